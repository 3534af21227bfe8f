"""`reidzoo embed`: write the features of images or sentences to an .npz file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from reidzoo.core.digests import compute_file_digests
from reidzoo.core.errors import ReidError
from reidzoo.core.plugins import PluginSources, load_plugins
from reidzoo.inference.extractor import Extractor
from reidzoo.inference.features_file import Features, write_temporary_rows
from reidzoo.inference.inputs import ProgressList
from reidzoo.jobs.model_arguments import ModelArguments, ModelSettings, PathArgument, reject_unused_modality
from reidzoo.jobs.skipped_images import SkippedImages, require_no_skipped_images
from reidzoo.retrieval.image_listing import list_images
from reidzoo.runtime.console import log_to_console
from reidzoo.runtime.files import claim_new_file, read_text

if TYPE_CHECKING:
    from reidzoo.zoo.build import ModelSource


@dataclass(frozen=True)
class EmbedResult:
    """What `embed_images` wrote.

    Attributes:
        features: `[n, dim]` float32, with unit-length rows. It is memory-mapped and read-only.
        paths: The absolute path, or the sentence, of each row.
        output: The .npz file.
        skipped: For each image that could not be decoded, its path and the reason.
    """

    features: np.ndarray
    paths: list[str] = field(repr=False)
    output: Path
    skipped: dict[str, str]


@log_to_console()
def embed_images(
    weights: "ModelSource | Extractor | None" = None,
    images: PathArgument | None = None,
    output: PathArgument = "features.npz",
    *,
    text: str | None = None,
    sentences: PathArgument | None = None,
    modality: str = "visible",
    model: ModelSettings = None,
    device: str = "auto",
    precision: str = "auto",
    compile: bool = True,
    keypoints: PathArgument = "coco",
    plugins: PluginSources = None,
) -> EmbedResult:
    """Extract features and write them to a NumPy file, as `reidzoo embed` does.

    Pass exactly one of `images`, `text` and `sentences`. Unreadable images are logged and skipped, and the result lists
    them. It is an error if no image can be read.

    Args:
        weights: A run directory, a checkpoint, `"hf:owner/name"`, a model or an `Extractor`.
        images: A directory, which is searched at any depth, or one file.
        output: The .npz file to create, with the arrays `features` and `paths`. An existing file is an error.
        text: One sentence, for a text-to-image model.
        sentences: A text file with one sentence on each line.
        modality: The images' modality: `"visible"` or `"infrared"`.
        model: The model's name, or a mapping of `model.*` settings such as `{"image_size": [384, 128]}`.
            By default `weights` determines the model.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:1"`.
        precision: `"auto"`, `"fp32"`, `"bf16"` or `"fp16"`.
        compile: On a CPU, compile the model with OpenVINO and cache it for later calls.
        keypoints: The pose detector's weights, for a model that reads poses: `"coco"` or a file.
        plugins: Plugins that are not installed, as `load_plugins` takes them.

    Returns:
        The features, their paths, and the skipped images.

    Example:
        ```python
        result = embed_images(weights="runs/my_run", images="crops", output="features.npz")
        print(result.features.shape, result.paths[0])
        ```
    """
    load_plugins(plugins)
    if sum(source is not None for source in (images, text, sentences)) != 1:
        raise ReidError('pass exactly one of images=DIRECTORY, text="a sentence" and sentences=FILE.')
    arguments = ModelArguments(weights, model, device, precision, compile, keypoints)
    if images is None:
        reject_unused_modality(modality, ("text", "visible"), "the input is text")
    with claim_new_file(output) as file:
        if images is None:
            return _embed_sentences(arguments, _read_sentences(text, sentences), file)
        return _embed_files(arguments, list_images(images).paths, modality, file)


def _embed_files(arguments: ModelArguments, paths: list[str], modality: str, output: Path) -> EmbedResult:
    digests = dict(zip(paths, compute_file_digests(paths).tolist(), strict=True))
    extractor, skipped = arguments.build_extractor(len(paths)), SkippedImages()
    chunks = extractor.stream(ProgressList(paths), is_live=False, modality=modality, unreadable=skipped)
    features = write_temporary_rows(chunks, extractor.embedding_dim, output.parent)
    if not len(features):
        require_no_skipped_images(skipped.reasons, len(paths))
    paths = [path for path in paths if path not in skipped.reasons]
    content = Features(features, paths, extractor.fingerprint, modality, [digests[path] for path in paths])
    content.write(output, extractor.weights.trained_on, extractor.weights.training_hashes)
    return EmbedResult(features, paths, output, skipped.reasons)


def _embed_sentences(arguments: ModelArguments, sentences: list[str], output: Path) -> EmbedResult:
    extractor = arguments.build_extractor(len(sentences))
    chunks = extractor.stream(text=ProgressList(sentences), is_live=False)
    features = write_temporary_rows(chunks, extractor.embedding_dim, output.parent)
    content = Features(features, sentences, extractor.fingerprint, "text")
    content.write(output, extractor.weights.trained_on, extractor.weights.training_hashes)
    return EmbedResult(features, sentences, output, {})


def _read_sentences(text: str | None, file: PathArgument | None) -> list[str]:
    lines = [text or ""] if file is None else read_text(Path(file).expanduser()).splitlines()
    if not (sentences := [line.strip() for line in lines if line.strip()]):
        raise ReidError(f"{'text=' if file is None else file} is empty. Write at least one sentence.")
    return sentences
