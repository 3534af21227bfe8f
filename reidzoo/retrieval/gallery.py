"""`Gallery`: a searchable collection of image features, together with the model that computed them."""

import os
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, Self

import numpy as np

from reidzoo.core.arrays import Arrays
from reidzoo.core.digests import compute_file_digests
from reidzoo.core.errors import ReidError, format_items
from reidzoo.inference.extractor import Extractor, UnreadableHandler
from reidzoo.inference.inputs import ProgressList, is_one_image
from reidzoo.retrieval import new_rows
from reidzoo.retrieval.directory_sync import MissingPolicy, plan_sync
from reidzoo.retrieval.gallery_file import FileSignature, read_gallery, write_gallery
from reidzoo.retrieval.gallery_rows import Rows, Tuning
from reidzoo.retrieval.image_listing import ImageListing, get_absolute_path, list_images
from reidzoo.retrieval.mapped_rows import MappedRows
from reidzoo.retrieval.nearest import import_faiss
from reidzoo.retrieval.thresholds import ThresholdSelector, ThresholdSetting
from reidzoo.runtime.locks import ForkSafeLock
from reidzoo.zoo.calibration_file import Calibrations, Threshold, get_calibration_path, read_calibrations
from reidzoo.zoo.checkpoint import ModelFingerprint
from reidzoo.zoo.weights import Weights

if TYPE_CHECKING:
    from reidzoo.zoo.build import ModelSource

DEFAULT_RECALL = 0.95


class Match(NamedTuple):
    """One search result.

    Attributes:
        path: The image's absolute path, or the name under which it was added.
        score: The cosine similarity, or the model's score if it scores pairs.
    """

    path: str
    score: float


def _synchronize[**P, T](method: Callable[Concatenate["Gallery", P], T]) -> Callable[Concatenate["Gallery", P], T]:
    """Run `method` under the gallery's lock, since a row's name and features are updated in separate steps."""

    @wraps(method)
    def run_with_lock(gallery: "Gallery", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        with gallery._lock:
            return method(gallery, *arguments, **keywords)

    return run_with_lock


class Gallery:
    """Named image features that can be searched by image or by sentence. It requires faiss.

    Threads can share a gallery, and it can be pickled. Nothing is written to disk until `save`.

    Args:
        model: An `Extractor`, or what `Extractor` accepts: a run directory, a checkpoint or a model.
            A calibration stored beside the checkpoint is copied into the gallery.
        **extractor_options: Options of `Extractor`, such as `device`. Not allowed if `model` is an `Extractor`.

    Attributes:
        extractor: The `Extractor` that encodes images and queries.

    Example:
        ```python
        gallery = Gallery("runs/my_run")
        gallery.add_directory("crops")
        gallery.save("crops.gallery")
        for path, score in Gallery.open("crops.gallery").search("query.jpg", top=5):
            print(path, score)
        ```
    """

    def __init__(self, model: "Extractor | ModelSource | Weights", **extractor_options: Any) -> None:
        import_faiss()  # fail before any image is encoded
        self.extractor = resolve_extractor(model, **extractor_options)
        self._rows = Rows([], {}, None, Tuning())
        self._lock = ForkSafeLock()
        self._signatures: dict[Path, FileSignature] = {}  # of the files that this gallery has read or written
        self._thresholds = ThresholdSelector({} if isinstance(model, Weights) else self._read_model_calibrations())

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        model: "Extractor | ModelSource | None" = None,
        *,
        read_only: bool = False,
        **extractor_options: Any,
    ) -> Self:
        """Load a gallery file, which contains the model and the thresholds.

        Args:
            path: The file that `save` or `reidzoo index` wrote.
            model: The same model, to use instead of the stored copy. Its calibration supplies the thresholds that the
                gallery lacks. A different model is an error.
            read_only: Memory-map the file instead of loading it. The gallery cannot be changed, and a search raises
                once the file has been overwritten in place.
            **extractor_options: Options of `Extractor`. Not allowed if `model` is an `Extractor`.
        """
        file = Path(path).expanduser().resolve()
        stored = read_gallery(file, memory_map=read_only)
        gallery = cls(stored.weights if model is None else model, **extractor_options)
        if model is not None:
            expected, actual = ModelFingerprint.from_model(stored.weights), gallery.extractor.fingerprint
            if not expected.matches(actual):
                raise ReidError(f"{path} was built with {expected}, not {actual}. Open it without other weights.")
        elif not (stored.has_all_calibrations or stored.calibrations):
            gallery.calibrations.update(gallery._read_model_calibrations())
        gallery.calibrations.update(stored.calibrations)
        gallery._rows, gallery._signatures[file] = stored.rows, stored.signature
        return gallery

    @_synchronize
    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the rows, the model and the thresholds to one file, atomically.

        Args:
            path: The file to write.
            overwrite: Replace any existing file. By default, only a file that this gallery opened or saved is
                replaced, and only if no other program has changed it since.
        """
        self._require_writable()
        file = Path(path).expanduser().resolve()
        self._rows.refresh_tuning()
        self._signatures[file] = write_gallery(
            file,
            self._rows,
            self.calibrations,
            self.extractor.weights,
            expected_signature=self._signatures.get(file),
            overwrite=overwrite,
        )

    def __len__(self) -> int:
        return len(self._rows.names)

    @_synchronize
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rows": copy(self._rows)}

    @property
    @_synchronize
    def names(self) -> Sequence[str]:
        """The name of every row, in the order in which they were added."""
        return tuple(self._rows.names)

    @property
    def calibrations(self) -> Calibrations:
        """The calibration for each search type. Set them with `gallery.calibrations.update(calibrate(...))`."""
        return self._thresholds.calibrations

    @property
    @_synchronize
    def recall(self) -> float:
        """The fraction of the ten best matches that a search finds. It is 1 unless search is approximate."""
        self._rows.refresh_tuning()
        return self._rows.tuning.recall

    def add(
        self,
        images: Any,
        names: Iterable[object] | None = None,
        *,
        boxes: Any = None,
        modality: str = "visible",
        channels: str = "rgb",
        unreadable: UnreadableHandler | None = None,
    ) -> None:
        """Encode images and add them. A row with the same name is replaced. After an error, nothing has changed.

        Args:
            images: One image or an iterable of them: paths, PIL images, or uint8 arrays of `[height, width, 3]`.
            names: One unique name per image or box. Files default to their absolute paths.
            boxes: `[n, 4]` as left, top, right and bottom in pixels. `images` is then one frame.
            modality: `"visible"` or `"infrared"`.
            channels: The channel order of arrays: `"rgb"` or `"bgr"`.
            unreadable: Called with the index and the error of each file that cannot be decoded, which is then
                skipped. By default such a file raises.

        Example:
            ```python
            gallery.add(["a.jpg", "b.jpg"])
            gallery.add(frame, ["gate, 14:02"], boxes=[[10, 20, 90, 200]], channels="bgr")
            ```
        """
        self._require_writable()
        options = {"modality": modality, "channels": channels, "unreadable": unreadable}
        self._append(*new_rows.encode_images(self.extractor, images, names, boxes=boxes, **options))

    def add_directory(
        self,
        directory: str | os.PathLike[str] | ImageListing,
        *,
        missing: MissingPolicy = "error",
        modality: str = "visible",
        unreadable: UnreadableHandler | None = None,
    ) -> None:
        """Add or update the images below a directory. Only new content is encoded, and moved files are renamed.

        Args:
            directory: Searched at any depth.
            missing: For rows of this directory's files that no longer exist: `"error"`, `"drop"` or `"keep"`.
            modality: `"visible"` or `"infrared"`.
            unreadable: As in `add`.
        """
        self._require_writable()
        listing = directory if isinstance(directory, ImageListing) else list_images(directory)
        digests = compute_file_digests(listing.paths)  # before decoding, so a file that changes is encoded next time
        with self._lock:
            plan = plan_sync(listing, digests, self._rows, modality, missing)
        paths, digests = [listing.paths[index] for index in plan.indices_to_encode], digests[plan.indices_to_encode]
        encoded_rows = new_rows.encode_named_images(
            self.extractor, ProgressList(paths), paths, digests, modality=modality, unreadable=unreadable
        )
        with self._lock:
            self._rows.remove(plan.names_to_remove)
            self._append(*plan.copied_rows)
            self._append(*encoded_rows)

    def add_features(
        self, features: Any, names: Iterable[object], model: Extractor | ModelFingerprint, modality: str = "visible"
    ) -> None:
        """Add features that were extracted earlier. A row with the same name is replaced.

        Args:
            features: An array or tensor of `[n, dim]`. Rows are scaled to unit length.
            names: One unique name per row.
            model: The `Extractor` that computed them. A model other than the gallery's is an error.
            modality: The images' modality: `"visible"` or `"infrared"`.
        """
        self._require_writable()
        features = new_rows.validate_features(features, model, self.extractor)
        self._append(*new_rows.convert_features(features, names, modality))

    @_synchronize
    def remove(self, names: str | os.PathLike[str] | Iterable[object]) -> None:
        """Remove rows. If any name is unknown, raise and remove nothing.

        Args:
            names: One name or an iterable of names. A file may be given by a relative path.
        """
        self._require_writable()
        existing = self._rows.name_set
        selected = {name if name in existing else get_absolute_path(name) for name in new_rows.list_names(names)}
        if unknown := selected - existing:
            raise ReidError(f"the gallery has no row named {format_items(sorted(unknown))}. Nothing was removed.")
        self._rows.remove(selected)

    @_synchronize
    def approximate(self, recall: float = DEFAULT_RECALL) -> float:
        """Switch to approximate search, which is faster on large galleries. It can miss a match, but scores are exact.

        Args:
            recall: The fraction of the ten best matches that a search must find, in (0, 1).

        Returns:
            The recall that was measured, with the gallery's rows as queries.
        """
        self._require_writable()
        require_approximate_search(self.extractor, recall)
        if not len(self):
            raise ReidError("approximate search is tuned on the gallery's rows, and it has none. Add images first.")
        self._rows.use_approximate_search(recall)
        return self.recall

    @_synchronize
    def exact(self) -> None:
        """Switch to exact search, which compares a query with every row. This is the default."""
        self._require_writable()
        self._rows.use_exact_search()

    @_synchronize
    def threshold(self, modality: str = "visible") -> Threshold | None:
        """Return the calibrated threshold for the gallery's current size, or None if it has none for these queries.

        Args:
            modality: The queries' modality: `"visible"`, `"infrared"` or `"text"`.
        """
        return self._thresholds.find_threshold(self._rows, modality)

    @_synchronize
    def floor(self, threshold: ThresholdSetting, modality: str = "visible") -> float:
        """Return the score that a match must exceed, or `-inf` if there is no minimum.

        Args:
            threshold: As in `search`.
            modality: The queries' modality: `"visible"`, `"infrared"` or `"text"`.
        """
        return self._thresholds.resolve_min_score(threshold, self._rows, modality)

    def search(
        self,
        image: Any = None,
        top: int = 10,
        *,
        text: str | None = None,
        modality: str = "visible",
        channels: str = "rgb",
        threshold: ThresholdSetting = "auto",
    ) -> list[Match]:
        """Find the best matches for one image or one sentence.

        Args:
            image: A path, a PIL image, or a uint8 array of `[height, width, 3]`.
            top: The maximum number of matches.
            text: A sentence, instead of `image`, for a text-to-image model.
            modality: The image's modality: `"visible"` or `"infrared"`.
            channels: The channel order of an array: `"rgb"` or `"bgr"`.
            threshold: The score that a match must exceed. `"auto"` is the calibrated threshold, if the gallery is
                calibrated. None returns the nearest rows whatever their scores.

        Returns:
            The matches, best first. An empty list means "no match".

        Example:
            ```python
            matches = gallery.search("query.jpg", top=5)
            matches = gallery.search(text="a man in a red coat")
            ```
        """
        if not (is_one_image(image) and isinstance(text, str | None)):
            raise ReidError("search takes one image or one sentence. Use search_features for several queries.")
        if self.extractor.scores_pairs and text is None:
            raise ReidError(f"{self.extractor.name} only scores sentences against images. Search with text=.")
        self._rows.require_intact()  # the model's weights may be mapped from the same file
        (query,) = self.extractor.iter_outputs(image, text=text, modality=modality, channels=channels)
        return self._find_matches(query, top, threshold, modality if text is None else "text")[0]

    def search_features(
        self,
        features: Any,
        model: Extractor | ModelFingerprint,
        top: int = 10,
        *,
        modality: str = "visible",
        threshold: ThresholdSetting = "auto",
    ) -> list[list[Match]]:
        """Find the best matches for several queries whose features were extracted earlier.

        Args:
            features: An array or tensor of `[query_count, dim]`.
            model: The `Extractor` that computed them. A model other than the gallery's is an error.
            top: The maximum number of matches per query.
            modality: The queries' modality: `"visible"`, `"infrared"` or `"text"`.
            threshold: As in `search`.

        Returns:
            One list of matches per query, best first.

        Example:
            ```python
            features = gallery.extractor(["a.jpg", "b.jpg"])
            matches_of_a, matches_of_b = gallery.search_features(features, gallery.extractor)
            ```
        """
        queries = {"embedding": new_rows.validate_features(features, model, self.extractor)}
        return self._find_matches(queries, top, threshold, modality)

    @_synchronize
    def _find_matches(self, queries: Arrays, top: int, threshold: ThresholdSetting, modality: str) -> list[list[Match]]:
        if top < 1:
            raise ReidError(f"top must be at least 1, got {top}.")
        if not (query_count := len(next(iter(queries.values())))) or not len(self):
            return [[] for _ in range(query_count)]
        self._rows.require_intact()
        min_score, names, top = self.floor(threshold, modality), self._rows.names, min(top, len(self))
        if self.extractor.scores_pairs:
            scores = self.extractor.compute_scores(queries, self._rows.read_columns())
            indices = np.argsort(-scores, axis=1, kind="stable")[:, :top]
            scores = np.take_along_axis(scores, indices, axis=1)
        else:
            scores, indices = self._rows.search(queries["embedding"], top, self.extractor.gpu_index)
        self._rows.require_intact()
        return [
            [Match(names[index], score) for score, index in zip(*neighbors, strict=True) if score > min_score]
            for neighbors in zip(scores.tolist(), indices.tolist(), strict=True)
        ]

    @_synchronize
    def _append(self, names: list[str], columns: Arrays) -> None:
        if names:
            self._rows.append(names, columns)

    def _require_writable(self) -> None:
        if isinstance(self._rows, MappedRows):
            raise ReidError("the gallery was opened with read_only=True. Open it without that to change or save it.")

    def _read_model_calibrations(self) -> Calibrations:
        checkpoint = self.extractor.weights.file
        has_file = checkpoint and get_calibration_path(checkpoint).is_file()  # checked first: a fingerprint is slow
        return read_calibrations(checkpoint, self.extractor.fingerprint) if has_file else {}


def resolve_extractor(model: "Extractor | ModelSource | Weights", **options: Any) -> Extractor:
    """Return `model` if it is an `Extractor`, and otherwise build one with `options`."""
    if not isinstance(model, Extractor):
        return Extractor(model, **options)
    if options:
        raise ReidError(
            f"{', '.join(options)} cannot be applied to an existing Extractor. Pass such options to Extractor(...)."
        )
    return model


def require_approximate_search(extractor: Extractor, recall: float) -> None:
    """Raise unless a gallery of `extractor`'s features can be searched approximately with this `recall`."""
    if extractor.scores_pairs:
        raise ReidError(f"{extractor.name} scores each query against every image, so its search cannot be approximate.")
    if not 0 < recall < 1:
        raise ReidError(f"recall must be in (0, 1), got {recall}.")
