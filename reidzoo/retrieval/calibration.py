"""Computing match thresholds from a labeled test split.

For each search type, sample queries and a gallery, collect each query's highest scores against other identities, and
fit the threshold that gives the requested false-match rate at each gallery size.
"""

import logging
import time
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from reidzoo.core.arrays import Arrays
from reidzoo.core.errors import ReidError
from reidzoo.core.junk import IMAGE_DIGEST, Junk
from reidzoo.core.samples import Dataset, Modality, Protocol, SampleTable
from reidzoo.core.text import split_words
from reidzoo.inference.extractor import Extractor
from reidzoo.retrieval.false_matches import ImpostorScores, count_identity_images
from reidzoo.runtime.console import create_progress_bar
from reidzoo.zoo.calibration_file import Calibration, format_search_type

log = logging.getLogger(__name__)

MAX_QUERY_COUNT = 5000
MAX_PAIR_SCORER_QUERY_COUNT = 1000
IMPOSTOR_SCORE_COUNT = 512  # per query
MAX_IMAGES_PER_IDENTITY = 32  # far below IMPOSTOR_SCORE_COUNT, so that one identity cannot supply every score
_TILE_SIZE = 2048


@dataclass(frozen=True)
class CalibrationFit:
    """A calibration, and the scores that it was computed from.

    Attributes:
        calibration: The thresholds.
        impostor_scores: `[query_count]`, each query's best score against another identity, or `-inf`.
        true_match_scores: `[query_count]`, each query's best score against its identity, or `-inf`.
    """

    calibration: Calibration
    impostor_scores: np.ndarray
    true_match_scores: np.ndarray


def fit_calibrations(
    extractor: Extractor, dataset: Dataset, rate: float, images_each: float
) -> dict[str, CalibrationFit]:
    """Calibrate each search type among the dataset's protocols.

    Args:
        extractor: The model.
        dataset: Its test split is used. It must not contain the model's training identities.
        rate: The target false-match rate, in (0, 1).
        images_each: Images per identity in the galleries that will be searched.

    Returns:
        A fit for each search type, such as `"visible to visible"`.
    """
    fits = {}
    for protocol in dataset.protocols:
        queries, gallery = _sample_protocol(dataset.test, protocol, extractor, images_each)
        search_type = format_search_type(queries.modality.tolist(), gallery.modality.tolist())
        if search_type in fits or len(np.unique(queries.modality)) != 1 or Modality.TEXT in gallery.modality:
            continue  # a search has one query modality, and a gallery holds only images
        if extractor.scores_pairs and Modality.TEXT not in queries.modality:
            raise ReidError(f"{extractor.name} only scores sentences, and {dataset.name} has none. Use a text dataset.")
        impostors, true_scores = _score_queries(extractor, queries, gallery, protocol.junk, images_each)
        calibration = Calibration(rate, *impostors.fit_thresholds(rate))
        threshold = calibration.threshold(len(gallery))
        calibration = replace(
            calibration,
            dataset=dataset.name,
            gallery_size=len(gallery),
            true_match_rate=_compute_true_match_rate(true_scores, queries.identity, threshold.score),
            identities=len(np.unique(queries.identity)),
            images_each=images_each,
            made=time.time(),
        )
        fits[search_type] = CalibrationFit(calibration, impostors.scores[:, 0], true_scores)
        if threshold.rate > rate * 1.001:
            log.warning(
                "%s identities are too few for rate=%g: with %s gallery images, the lowest false-match rate that can "
                "be estimated is %.2g. Add labeled identities, or raise rate=.",
                calibration.identities,
                rate,
                len(gallery),
                threshold.rate,
            )
    if not fits:
        raise ReidError(f"{dataset.name} has no protocol with one query modality and a gallery of images.")
    return fits


def _sample_protocol(
    test: SampleTable, protocol: Protocol, extractor: Extractor, images_each: float
) -> tuple[SampleTable, SampleTable]:
    """Sample queries and a gallery. The gallery is sorted by modality."""
    trial_queries, gallery = test.take(protocol.trials[0].query), test.take(protocol.trials[0].gallery)
    if len(np.unique(gallery.identity)) < 2:
        raise ReidError("calibration needs at least two identities in the test split. Add labeled images.")
    gallery = gallery.take(np.sort(_sample_evenly(gallery, max(MAX_IMAGES_PER_IDENTITY, ceil(images_each)))))
    # A low rate needs many queries, so every test row with a query's identity and modality serves as one.
    queries = test.take(np.isin(test.identity, trial_queries.identity) & np.isin(test.modality, trial_queries.modality))
    query_count = MAX_PAIR_SCORER_QUERY_COUNT if extractor.scores_pairs else MAX_QUERY_COUNT
    queries = queries.take(_sample_evenly(queries, MAX_IMAGES_PER_IDENTITY)[:query_count])
    if Modality.TEXT in queries.modality:  # a search rejects a sentence that has no known word
        queries = queries.take(np.array([any(map(extractor.has_word, split_words(text))) for text in queries.source]))
    return queries, gallery.take(np.argsort(gallery.modality, kind="stable"))


def _sample_evenly(table: SampleTable, max_count_per_identity: int) -> np.ndarray:
    """Return random row indices, ordered so that every prefix covers as many identities as possible."""
    groups = table.group_rows_by_identity(np.random.default_rng(0).permutation(len(table)))
    groups = [groups[index][:max_count_per_identity] for index in np.random.default_rng(0).permutation(len(groups))]
    ranks = np.concatenate([np.arange(len(group)) for group in groups])
    return np.concatenate(groups)[np.argsort(ranks, kind="stable")]


def _encode_table(extractor: Extractor, table: SampleTable) -> Arrays:
    """Return the model's outputs for a table that is sorted by modality."""
    chunks = []
    with create_progress_bar("encoding", len(table), "row") as progress:
        for modality in map(Modality, np.unique(table.modality)):
            sources = table.source[table.modality == modality]
            inputs = {"text": sources} if modality == Modality.TEXT else {"images": sources, "modality": modality.name}
            for chunk in extractor.iter_outputs(**inputs):
                chunks.append(chunk)
                progress.update(len(next(iter(chunk.values()))))
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _score_queries(
    extractor: Extractor, queries: SampleTable, gallery: SampleTable, junk: Junk, images_each: float
) -> tuple[ImpostorScores, np.ndarray]:
    """Return each query's highest impostor scores, and the score of its best true match or `-inf`."""
    query_outputs, gallery_outputs = _encode_table(extractor, queries), _encode_table(extractor, gallery)
    labels = np.unique(np.concatenate([queries.identity, gallery.identity]), return_inverse=True)[1]
    query_identities, gallery_identities = np.split(labels, [len(queries)])
    # A search sees every impostor, whatever the protocol hides. A true match must come from another camera.
    impostor_junk = Junk().add_rule(IMAGE_DIGEST).encode_tables(queries, gallery)
    true_match_junk = junk.add_rule("identity", "camera").add_rule(IMAGE_DIGEST).encode_tables(queries, gallery)
    best_scores, best_indices = np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int32)
    true_scores = np.full(len(queries), -np.inf, np.float32)
    for tile in np.split(np.arange(len(gallery), dtype=np.int32), range(_TILE_SIZE, len(gallery), _TILE_SIZE)):
        scores = extractor.compute_scores(query_outputs, {name: rows[tile] for name, rows in gallery_outputs.items()})
        is_same_identity = query_identities[:, None] == gallery_identities[tile]
        is_true_match = is_same_identity & ~true_match_junk.compute_mask(gallery_rows=tile)
        true_scores = np.maximum(true_scores, scores.max(1, initial=-np.inf, where=is_true_match))
        scores[is_same_identity | impostor_junk.compute_mask(gallery_rows=tile)] = -np.inf
        scores, indices = np.hstack([best_scores, scores]), np.hstack([best_indices, np.tile(tile, (len(scores), 1))])
        order = np.argsort(-scores, axis=1)[:, :IMPOSTOR_SCORE_COUNT]
        best_scores, best_indices = (np.take_along_axis(values, order, axis=1) for values in (scores, indices))
    if not np.isfinite(best_scores).any():
        raise ReidError("all test identities consist of copies of one image. Calibration needs distinct images.")
    return ImpostorScores(best_scores, best_indices, query_identities, gallery_identities, images_each), true_scores


def _compute_true_match_rate(true_scores: np.ndarray, identities: np.ndarray, min_score: float) -> float | None:
    """Return the fraction of queries whose true match exceeds `min_score`, averaged over identities."""
    if not (has_match := np.isfinite(true_scores)).any():
        return None
    query_weights = 1 / count_identity_images(identities[has_match])
    return float(np.average(true_scores[has_match] > min_score, weights=query_weights))
