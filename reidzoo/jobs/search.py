"""`reidzoo search`: find the best matches for an image or a sentence in a gallery file."""

import logging
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from reidzoo.core.errors import ReidError
from reidzoo.core.plugins import PluginSources, load_plugins
from reidzoo.inference.extractor import Extractor
from reidzoo.jobs.model_arguments import ModelArguments, ModelSettings, PathArgument, reject_unused_modality
from reidzoo.retrieval.gallery import Match
from reidzoo.retrieval.thresholds import ThresholdSetting
from reidzoo.runtime.console import log_to_console
from reidzoo.runtime.files import claim_new_file
from reidzoo.zoo.calibration_file import Threshold

if TYPE_CHECKING:
    from reidzoo.zoo.build import ModelSource

log = logging.getLogger(__name__)


class SearchResult(list[Match]):
    """The list of matches from `search_gallery`, best first. An empty list means "no match".

    Attributes:
        min_score: The score that a match had to exceed, or `-inf` if no threshold applied.
        best_score: The highest score in the gallery, even if it is below `min_score`. None for an empty gallery.
    """

    def __init__(self, matches: Iterable[Match], min_score: float, best_score: float | None) -> None:
        super().__init__(matches)
        self.min_score, self.best_score = min_score, best_score


@log_to_console()
def search_gallery(
    gallery: PathArgument,
    image: PathArgument | None = None,
    *,
    text: str | None = None,
    top: int = 10,
    threshold: ThresholdSetting = "auto",
    output: PathArgument | None = None,
    modality: str = "visible",
    weights: "ModelSource | Extractor | None" = None,
    model: ModelSettings = None,
    device: str = "auto",
    precision: str = "auto",
    compile: bool = True,
    keypoints: PathArgument = "coco",
    plugins: PluginSources = None,
) -> SearchResult:
    """Search a gallery file, as `reidzoo search` does. It requires faiss.

    Each call opens the file. For many searches, or for images in memory, use `Gallery.open` and `Gallery.search`.

    Args:
        gallery: The gallery file.
        image: The query image's file.
        text: A sentence, instead of `image`, for a text-to-image model.
        top: The maximum number of matches.
        threshold: The score that a match must exceed. `"auto"` is the calibrated threshold, if the gallery is
            calibrated. None or `"none"` returns the nearest images whatever their scores.
        output: A .png file to create, which shows the query beside its matches.
        modality: The modality of `image`: `"visible"` or `"infrared"`.
        weights: The gallery's model. Its calibration supplies the thresholds that the gallery lacks.
        model: As in `embed_images`.
        device: As in `embed_images`.
        precision: As in `embed_images`.
        compile: As in `embed_images`.
        keypoints: As in `embed_images`.
        plugins: Plugins that are not installed, as `load_plugins` takes them.

    Returns:
        The matches, best first.

    Example:
        ```python
        for path, score in search_gallery(gallery="crops.gallery", image="query.jpg", top=5):
            print(path, score)
        ```
    """
    load_plugins(plugins)
    if (image is None) == (text is None):
        raise ReidError('pass exactly one of image=FILE and text="a sentence".')
    if text is not None:
        reject_unused_modality(modality, ("text", "visible"), "the query is text")
        modality = "text"
    elif image is not None and not Path(image).expanduser().exists():
        raise ReidError(f"there is no file at {image}. Set image= to the path of the query image.")
    if output and Path(output).suffix.lower() != ".png":
        raise ReidError(
            f"output= is an image of the matches and must end in .png, got {output}. For data, use format=json."
        )
    arguments = ModelArguments(weights, model, device, precision, compile, keypoints)

    with claim_new_file(output) if output else nullcontext() as file:
        opened = arguments.open_gallery(gallery, expected_images=1, read_only=True)
        nearest = opened.search(image, top, text=text, modality=modality, threshold=None)
        min_score = opened.floor(threshold, modality)
        if threshold == "auto":
            _log_threshold(opened.threshold(modality))
        matches = [match for match in nearest if match.score > min_score]
        if file:
            from reidzoo.reports.contact_sheet import draw_matches

            query = str(text) if image is None else Path(image).expanduser()
            draw_matches(file, query, matches, opened.extractor.image_size)
    return SearchResult(matches, min_score, nearest[0].score if nearest else None)


def _log_threshold(threshold: Threshold | None) -> None:
    if threshold is None:
        log.info(
            "The gallery has no threshold, so these are the nearest images even if none is a match. "
            "`reidzoo calibrate` computes one."
        )
    else:
        message = "Matches must score above %.3f, for an estimated false-match rate of %.2g%%."
        log.info(message, threshold.score, min(99, 100 * threshold.rate))
