"""The backend that runs any model in torch, in batches, on a CPU or a GPU."""

import math
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from threading import Lock
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from reidzoo.core.arrays import Arrays, convert_to_array
from reidzoo.core.batch import Batch, Outputs, Preprocessing, Scorer, convert_pixels_to_float
from reidzoo.core.errors import ReidError
from reidzoo.core.model import ReidModel
from reidzoo.core.pose import flip_keypoints
from reidzoo.core.samples import POSE, Modality
from reidzoo.core.text import parse_caption
from reidzoo.datasets.keypoints import convert_coco_keypoints
from reidzoo.evaluation.scorers import compute_dot_scores
from reidzoo.inference import pose_detector
from reidzoo.inference.backends.base import Backend, BackendOptions, ModelMetadata, TableChunk
from reidzoo.inference.backends.compilation import Probe, can_compile, compile_model, is_faster_compiled
from reidzoo.inference.backends.compiled_network import CompiledNetwork
from reidzoo.inference.fusion import fuse_modules
from reidzoo.inference.inputs import IndexedSource, UnreadableHandler, map_images
from reidzoo.loading.decode import resize_image
from reidzoo.loading.loader import Loader
from reidzoo.runtime.cuda_graph import MAX_GRAPH_COUNT, GraphedFunction, declares_cuda_graph_support, is_graph_device
from reidzoo.runtime.devices import Runtime
from reidzoo.runtime.hardware import is_forked
from reidzoo.zoo.build import ModelSource, resolve_model
from reidzoo.zoo.checkpoint import extract_weights
from reidzoo.zoo.weights import Weights

BATCH_PIXELS = {"cpu": 16 * 256 * 128, "cuda": 256 * 256 * 128}  # a small batch's activations fit a CPU's cache
_GALLERY_TILE_SIZE = 4096
_GRAPH_BATCH_MULTIPLE = 8
_GRAPH_LOCK = Lock()  # a CUDA graph has one set of input and output buffers


class TorchBackend(Backend):
    """Runs a `ReidModel` eagerly or, on request, as CUDA graphs.

    Args:
        model: A fused model, which is moved to the device in place.
        weights: The model's weights.
        options: The device, the precision, the keypoint detector's weights, and whether to use CUDA graphs.
    """

    def __init__(self, model: ReidModel, weights: Weights, options: BackendOptions) -> None:
        metadata = ModelMetadata(
            model.preprocessing.size,
            model.preprocessing.interpolation,
            embedding_dim=model.num_features if "embedding" in model.output_shapes else 0,
            modalities=sorted(model.modalities),
            scores_pairs=model.scorer is not None,
            is_faster_compiled=is_faster_compiled(model),
        )
        super().__init__(weights, metadata)
        self.runtime = runtime = Runtime.choose(options.device, options.precision)
        self.model, self.can_compile = model.to(runtime.device), can_compile(model, runtime)
        self.gpu_index = (runtime.device.index or 0) if runtime.device.type == "cuda" else None
        self._keypoint_weights = options.keypoints
        self._uses_graphs = (
            options.cuda_graph and is_graph_device(runtime.device) and declares_cuda_graph_support(model)
        )
        self._graphs: GraphedFunction | None = None

    @classmethod
    def load(cls, source: ModelSource | Weights, options: BackendOptions) -> Self:
        """Build the model of `source`, or copy it. An already fused model is used without a copy."""
        _limit_threads_after_fork()
        model = resolve_model(source)
        if model.is_fused:
            return cls(model, extract_weights(model), options)
        model = deepcopy(model).float() if model is source else model
        weights = extract_weights(model)
        if isinstance(source, Weights) and source.has_all_options:
            state = source.state
        else:  # a copy, since fusing overwrites the model's tensors
            state = {name: convert_to_array(values).copy() for name, values in weights.state.items()}
        return cls(fuse_modules(model), replace(weights, state=state), options)

    def __getstate__(self) -> dict[str, Any]:
        """CUDA graphs cannot be pickled, so a copy captures them again."""
        return vars(self) | {"_graphs": None}

    def compile_network(self, modality: Modality, probe: Probe | None = None) -> CompiledNetwork | None:
        """Call `compile_model` with this backend's model and precision."""
        return compile_model(self.model, modality, self.runtime.precision, probe)

    def encode_images(
        self, sources: Iterable[IndexedSource], modality: Modality, unreadable: UnreadableHandler | None
    ) -> Iterator[Arrays]:
        _limit_threads_after_fork()
        resizings = [self.model.preprocessing, *[pose_detector.PREPROCESSING] * self.model.uses_keypoints]

        def resize_inputs(image: Image.Image, _is_only_image: bool) -> list[np.ndarray]:
            return [resize_image(image, resizing) for resizing in resizings]

        for chunk in map_images(resize_inputs, sources, select_batch_size(self.model, self.runtime), unreadable):
            yield self._encode_pixels(modality, *map(np.stack, zip(*chunk, strict=True)))

    def encode_table(self, loader: Loader, batches: Sequence[np.ndarray], flip: bool) -> Iterator[TableChunk]:
        with self.runtime.autocast():
            for batch in loader.iter_batches(batches):
                views = [self.model(batch)]
                if flip and len(batch.images):
                    views.append(self.model(batch.replace_images(batch.images.flip(3), flip_keypoints)))
                names = [name for name in self.model.retrieval_outputs if name in views[0]]  # captions have fewer
                yield batch.row, {name: torch.stack([view[name].float() for view in views]).mean(0) for name in names}

    def encode_text(self, sentences: Sequence[str]) -> Arrays:
        _limit_threads_after_fork()
        for sentence in sentences:
            if not any(map(self.has_word, parse_caption(sentence))):
                raise ReidError(
                    f"the model knows none of the words in {sentence!r}. Use words from its training captions."
                )
        return self._encode_batch(Batch.from_captions(self.model.tokenize(sentences), self.runtime.device))

    def has_word(self, word: str) -> bool:
        return self.model.has_word(word)

    @torch.no_grad()
    def compute_scores(self, queries: Arrays, gallery: Arrays) -> np.ndarray:
        def move_to_device(arrays: Arrays, rows: slice) -> Outputs:
            return {name: torch.from_numpy(values[rows]).to(self.runtime.device) for name, values in arrays.items()}

        _limit_threads_after_fork()
        scorer = get_pair_scorer(self.model, self.runtime) or compute_dot_scores
        query_outputs, starts = move_to_device(queries, slice(None)), range(len(next(iter(gallery.values()))))
        tiles = (
            move_to_device(gallery, slice(start, start + _GALLERY_TILE_SIZE)) for start in starts[::_GALLERY_TILE_SIZE]
        )
        return torch.cat([scorer(query_outputs, tile).float() for tile in tiles], dim=1).cpu().numpy()

    @cached_property
    def _keypoint_detector(self) -> Any:
        return pose_detector.load_keypoint_detector(self._keypoint_weights, self.runtime.device)

    def _encode_pixels(self, modality: Modality, pixels: np.ndarray, pose_pixels: np.ndarray | None = None) -> Arrays:
        """Encode `[n, height, width, 3]` uint8. `pose_pixels` is the same images at the keypoint detector's size."""
        images = self._preprocess(pixels, self.model.preprocessing)
        if self._uses_graphs and pose_pixels is None and len(images) <= MAX_GRAPH_COUNT * _GRAPH_BATCH_MULTIPLE:
            return self._replay_graph(images, modality)
        batch = Batch.from_images(images, modality)
        if pose_pixels is not None:
            pose_images = self._preprocess(pose_pixels, pose_detector.PREPROCESSING)
            keypoints = pose_detector.predict_keypoints(self._keypoint_detector, pose_images).cpu().numpy()
            batch = replace(batch, extras={POSE: torch.from_numpy(convert_coco_keypoints(keypoints)).to(images.device)})
        return self._encode_batch(batch)

    def _preprocess(self, pixels: np.ndarray, preprocessing: Preprocessing) -> Tensor:
        return preprocessing.normalize(convert_pixels_to_float(torch.from_numpy(pixels).to(self.runtime.device)))

    @torch.no_grad()
    def _encode_batch(self, batch: Batch) -> Arrays:
        return {name: values.cpu().numpy() for name, values in self._forward(batch).items()}

    @torch.inference_mode()
    def _replay_graph(self, images: Tensor, modality: Modality) -> Arrays:
        """Avoid the launch overhead of a small batch. Padding lets a few graphs serve every batch size."""
        padded = pad(images, (0, 0, 0, 0, 0, 0, 0, -len(images) % _GRAPH_BATCH_MULTIPLE))
        with _GRAPH_LOCK:
            self._graphs = self._graphs or GraphedFunction(self._forward, self.runtime.device)
            outputs = self._graphs(Batch.from_images(padded, modality))
            return {name: values[: len(images)].cpu().numpy() for name, values in outputs.items()}

    def _forward(self, batch: Batch) -> Outputs:
        with self.runtime.autocast():
            outputs = self.model(batch)
        return {name: outputs[name].float() for name in self.model.retrieval_outputs if name in outputs}


def select_batch_size(model: ReidModel, runtime: Runtime) -> int:
    """Return the inference batch size for the model's image size on the device."""
    return max(1, BATCH_PIXELS[runtime.device.type] // math.prod(model.preprocessing.size))


def get_pair_scorer(model: ReidModel, runtime: Runtime) -> Scorer | None:
    """Return the model's `scorer` on the device, in the precision that it declares, or None if it has none."""
    scorer = model.scorer and model.eval().to(runtime.device).scorer
    return runtime.autocast()(scorer) if scorer and model.autocasts_scorer else scorer


def _limit_threads_after_fork() -> None:
    """In a forked process, OpenMP would wait forever for the parent's threads."""
    if is_forked():
        torch.set_num_threads(1)
