"""`ReidModel` and `ModelOptions`: the interface between a model and the code that trains or runs it."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, zip_longest
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from reidzoo.core.batch import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Batch,
    Interpolation,
    Outputs,
    OutputShape,
    Preprocessing,
    Scorer,
    parse_image_modalities,
)
from reidzoo.core.blocks import Layers, group_by_block, group_by_timm_matcher
from reidzoo.core.errors import ReidError
from reidzoo.core.image_hashes import TrainingHashes
from reidzoo.core.options import Options
from reidzoo.core.samples import UNKNOWN, Dataset, DatasetInfo, Modality

log = logging.getLogger(__name__)

IMAGENET_STATISTICS = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
ImageSize = tuple[Annotated[int, Field(ge=16, le=2048)], Annotated[int, Field(ge=16, le=2048)]]


class PretrainedFile(NamedTuple):
    """A checkpoint on the Hugging Face Hub, pinned by revision and checksum."""

    repository: str
    filename: str
    revision: str
    sha256: str


@dataclass(frozen=True)
class Attention:
    """What a model attends to when it scores one caption against one image, for visualization.

    Attributes:
        words: The caption's words that the model reads.
        word_weights: A weight in [0, 1] for each word, or none.
        region_maps: `[height, width]` maps over the image, by title.
        word_weight_label: What `word_weights` measures, for a legend.
    """

    words: Sequence[str]
    word_weights: Sequence[float] = ()
    region_maps: Mapping[str, Tensor] = field(default_factory=dict)
    word_weight_label: str = "Word weight"


class ModelOptions(Options):
    """The options of every model. Subclass it to add more.

    Attributes:
        pretrained: True downloads ImageNet weights, False starts from random weights, and a path reads that file.
        image_size: The input's `(height, width)`.
        interpolation: The filter that resizes images to `image_size`.
        mean: The per-channel mean for normalization. None selects the backbone's.
        std: The per-channel standard deviation. None selects the backbone's.
    """

    pretrained_file_options: ClassVar[tuple[str, ...]] = ("pretrained",)  # dropped when trained weights are loaded

    pretrained: bool | str = True
    image_size: ImageSize = (256, 128)
    interpolation: Interpolation = "bilinear"
    mean: tuple[float, float, float] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None

    @classmethod
    def get_pretrained_file(cls, name: str, node: Mapping[str, Any]) -> PretrainedFile | None:
        """Return the checkpoint that `pretrained=True` downloads for the registered architecture `name`, if any.

        Args:
            name: The architecture's name in the registry.
            node: The config node of the model being built, which may have this architecture as its `backbone`.
        """
        return None

    def list_initialization_departures(self) -> list[str]:
        """List how a run that starts from these options, without `weights=`, departs from the model's paper."""
        return [] if self.pretrained else ["random initialization"]


class ReidModel(nn.Module):
    """Maps images (or captions) to named tensors, in both training and eval mode. It has no classifier or loss.

    A subclass sets `output_shapes` and implements `encode`.

    Args:
        options: The model's options.
        trained_on: The training set's description, which sizes a camera embedding or a vocabulary.
        statistics: The `mean` and `std` that the backbone was pretrained with.

    Attributes:
        preprocessing: The input's size, interpolation, mean and std.
        output_shapes: The shape of each output that a loss term may read.
        retrieval_outputs: The outputs that evaluation keeps.
        scorer: None, or a method `(queries, gallery) -> [queries, gallery]` to use instead of comparing embeddings.
        autocasts_scorer: Whether `scorer` runs in the job's precision instead of float32.
        compute_attention: None, or a method `(caption, batch) -> Attention` for a batch of one image, in eval mode.
        modalities: The modalities that the model distinguishes.
        uses_cameras: Whether `encode` reads `batch.camera`.
        uses_keypoints: Whether `encode` reads the keypoints in `batch.extras`.
        missing_keypoints_hint: A sentence for the error about a dataset without keypoints.
        supports_cuda_graph: Set it on the registered class if batches with equal shapes and modalities run the same
            operators, without synchronizing the GPU. Subclasses do not inherit it.
        splits_by_modality: Whether the operators depend on each modality's row count in the batch.
        averages_mirror_images: Whether `test.flip` may average the outputs of an image and its mirror image.
        lr_factors: Default learning rate factors by submodule name, which `optimizer.lr_factors` overrides.
        variant: A label for all results, if an option makes the model a different method than its name says.
        stores_centers: Whether the trainer fills the buffer `centres`, `[identities, embedding_dim]`, when it ends.
        is_fused: Whether the model was rewritten for inference, after which it cannot be trained or saved.
        name: The model's name in the registry.
        trained_before: The datasets of the weights that training started from, earliest first.
        training_hashes: Hashes of the training images, which no test may use.
        checkpoint: The file that its re-identification weights were loaded from.

    Example:
        ```python
        @MODELS.register("linear", ModelOptions)
        class Linear(ReidModel):
            def __init__(self, options, trained_on):
                super().__init__(options, trained_on)
                self.projection = nn.Linear(3, 16)
                self.output_shapes = {"embedding": OutputShape(16)}

            def encode(self, batch):
                return {"embedding": self.projection(batch.images.mean((2, 3)))}
        ```
    """

    output_shapes: dict[str, OutputShape]
    retrieval_outputs: tuple[str, ...] = ("embedding",)
    scorer: Scorer | None = None
    autocasts_scorer = False
    compute_attention: Callable[[str, Batch], Attention] | None = None
    modalities: frozenset[Modality] = frozenset({Modality.VISIBLE})
    uses_cameras = False
    uses_keypoints = False
    missing_keypoints_hint = ""
    supports_cuda_graph = False
    splits_by_modality = False
    averages_mirror_images = True
    lr_factors: Mapping[str, float] = {}
    variant = ""
    stores_centers = False
    centres: Tensor
    is_fused = False
    name: str
    trained_before: tuple[str | None, ...] = ()
    training_hashes: TrainingHashes = ()
    checkpoint: Path | None = None

    def __init__(
        self,
        options: ModelOptions,
        trained_on: DatasetInfo,
        statistics: Mapping[str, Any] = IMAGENET_STATISTICS,
    ) -> None:
        super().__init__()
        self.options = options
        self.trained_on = trained_on
        self.preprocessing = Preprocessing(
            options.image_size,
            options.interpolation,
            options.mean or statistics["mean"],
            options.std or statistics["std"],
        )

    @property
    def num_features(self) -> int:
        """The dimension of the `embedding` output."""
        if "embedding" not in self.output_shapes:
            raise ReidError(f"{self.name} has no embedding. It scores pairs, with `scorer`.")
        return self.output_shapes["embedding"].width

    def forward(
        self,
        batch: Batch | Tensor,
        modality: str | Sequence[str] | Tensor = "visible",
        camera: int | Sequence[int] | Tensor | None = None,
    ) -> Outputs:
        """Encode images.

        Args:
            batch: RGB images, `[batch, 3, height, width]`. The model normalizes uint8 images itself, and takes
                floating-point images as already normalized with `preprocessing`. A `Batch` is also accepted.
            modality: "visible" or "infrared" (or 0 or 1), for all images or for each, in any order.
            camera: An index into `trained_on.cameras`, for all images or for each, as `ImageDataset` gives them.
                None or -1 is an unknown camera. A model without a camera embedding ignores it.

        Returns:
            Named tensors, in the order of the images. `embedding` is `[batch, num_features]`, not of unit length.

        Example:
            ```python
            features = model(batch["image"], camera=batch["camera"], modality=batch["modality"])["embedding"]
            ```
        """
        if isinstance(batch, Batch):
            if camera is not None or not (isinstance(modality, str) and modality == "visible"):
                raise ReidError(
                    "a Batch has its own camera and modality. Pass camera= or modality= with a tensor only."
                )
            return self.encode(batch)
        batch = Batch.from_images(self._prepare_images(batch))
        if camera is not None:
            batch = replace(batch, camera=self._prepare_cameras(camera, batch.images))
        modalities = parse_image_modalities(modality, len(batch.images))
        if modalities == sorted(modalities):
            return self.encode(replace(batch, modality=torch.tensor(modalities)))
        # A Batch is sorted by modality, so that each modality's batch normalization sees all of its images at once.
        sorted_modalities, order = torch.tensor(modalities).sort(stable=True)
        batch = replace(batch, images=batch.images[order], camera=batch.camera[order], modality=sorted_modalities)
        return {name: value[order.argsort()] for name, value in self.encode(batch).items()}

    def encode(self, batch: Batch) -> Outputs:
        """Return the named outputs for `batch`, each with one entry per row. Retrieval compares `embedding`."""
        raise NotImplementedError

    def compare(self, images: Outputs, captions: Outputs, batch: Batch) -> Outputs:
        """Return a text model's training outputs, from the separate outputs for a batch's `images` and `captions`.

        Any computation that relates one row to another belongs here, so that processes can share a batch.
        """
        raise ReidError(f"{self.name} has no `compare` method, so it trains on one process only.")

    def adapt_to_dataset(self, dataset: DatasetInfo) -> None:
        """Prepare trained weights for training on `dataset`. Override it if the dataset sizes any of them."""
        self.trained_on = dataset

    def adapt_state(self, state: dict[str, Tensor], options: Mapping[str, Any]) -> dict[str, Tensor]:
        """Convert a `state` dict saved with other `options`. Override it if a tensor depends on the input size."""
        return state

    def tokenize(self, captions: Sequence[str]) -> Tensor:
        """Convert `captions` to `Batch.tokens`. A text model implements it."""
        raise NotImplementedError

    def has_word(self, word: str) -> bool:
        """Return whether a text model's vocabulary contains `word`."""
        return True

    def check_captions(self, captions: Iterable[str]) -> None:
        """Log any warnings about the test `captions`, before a job starts."""

    def list_data_departures(self, dataset: Dataset) -> list[str]:
        """List the inputs that the model's paper uses and `dataset` lacks, such as "no viewpoint labels"."""
        return []

    def list_layers(self) -> Layers:
        """List the parameters of each layer of the backbone, from the input on, for `optimizer.layer_decay`.

        The default is timm's grouping of the model's timm networks, aligned at their outputs. Without any, it is the
        blocks of the submodule `backbone`. A parameter that is not listed keeps the full learning rate.
        """
        stacks = [group_by_timm_matcher(module) for module in self.modules() if hasattr(module, "group_matcher")]
        if not stacks and hasattr(self, "backbone"):
            return group_by_block(self.get_submodule("backbone"))
        return [list(chain(*layers)) for layers in zip_longest(*map(reversed, stacks), fillvalue=[])][::-1]

    def maps(self, batch: Batch) -> Mapping[str, Tensor]:
        """Return `[batch, height, width]` maps for visualization, by title. The default is the last map's energy."""
        last_map: list[Tensor] = []

        def record_map(layer: nn.Module, inputs: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.ndim == 4 and output.shape[2] > 1:
                last_map[:] = [output[: len(batch.images)]]

        with ExitStack() as hooks:
            for layer in getattr(self, "backbone", self).modules():
                hooks.enter_context(layer.register_forward_hook(record_map))
            self(batch)
        return {"activation": last_map[0].float().square().mean(1)} if last_map else {}

    def save_pretrained(self, folder: str | Path, **keywords: Any) -> Path:
        """Write the weights and a model card to the directory `folder`. See `reidzoo.save_pretrained`."""
        from reidzoo.zoo.hub import save_pretrained

        return save_pretrained(self, folder, **keywords)

    def push_to_hub(self, repository: str, **keywords: Any) -> str:
        """Upload the weights and a model card to `repository`. See `reidzoo.push_to_hub`."""
        from reidzoo.zoo.hub import push_to_hub

        return push_to_hub(self, repository, **keywords)

    def _prepare_images(self, images: Tensor) -> Tensor:
        if not isinstance(images, Tensor):
            hint = ' Pass batch["image"].' if isinstance(images, Mapping) else " Extractor takes paths and arrays."
            raise ReidError(f"a model takes a tensor of images, got {type(images).__name__}.{hint}")
        if images.ndim != 4 or images.shape[1] != 3 or not (images.dtype == torch.uint8 or images.is_floating_point()):
            raise ReidError(
                "images must be [batch, 3, height, width], in uint8 or normalized floating point, "
                f"got {list(images.shape)} in {images.dtype}."
            )
        if images.dtype != torch.uint8:
            return images
        return self.preprocessing.normalize(images.to(torch.float32, memory_format=torch.channels_last) / 255)

    def _prepare_cameras(self, camera: int | Sequence[int] | Tensor, images: Tensor) -> Tensor:
        expected = f"camera must be one integer index or {len(images)} of them, as ImageDataset gives"
        try:
            indices = torch.as_tensor(camera)
        except (TypeError, ValueError):
            raise ReidError(f"{expected}, got {camera!r:.60}.") from None
        if indices.shape not in ((), (len(images),)) or indices.is_floating_point():
            raise ReidError(f"{expected}, got {list(indices.shape)} in {indices.dtype}.")
        if self.uses_cameras and not torch.compiler.is_compiling():
            min_index, max_index = torch.stack(indices.aminmax()).tolist()
            if not (camera_count := len(self.trained_on.cameras)):
                if max_index != UNKNOWN:
                    _warn_cameras_ignored(self.name)
            elif min_index < UNKNOWN or max_index >= camera_count:
                raise ReidError(
                    f"camera must be from 0 to {camera_count - 1}, or -1 for an unknown camera, got {min_index} to "
                    f"{max_index}. Use the indices of ImageDataset(table, model=model), or to train on other cameras "
                    "pass dataset=dataset.info to build_model."
                )
        return indices.to(images.device, torch.long).expand(len(images))


@cache  # once per model, instead of once per batch
def _warn_cameras_ignored(model_name: str) -> None:
    log.warning("%s has no cameras, so it ignores camera=. Pass dataset=dataset.info to build_model.", model_name)
