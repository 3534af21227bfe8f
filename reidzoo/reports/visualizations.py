"""Visualizations of one model's results under a dataset's main protocol. Each uses a sample of bounded size."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from reidzoo.core.batch import Batch, Outputs, Scorer
from reidzoo.core.model import Attention, ReidModel
from reidzoo.core.samples import IMAGE_MODALITIES, PAIR, Dataset, Modality
from reidzoo.evaluation.blocks import select_rows
from reidzoo.evaluation.evaluator import EncodedRows, find_encoded_rows
from reidzoo.evaluation.metrics import Metrics
from reidzoo.evaluation.scorers import METRICS
from reidzoo.inference.encoding import build_loader
from reidzoo.reports.charts import FALSE_MATCH_COLOR, TRUE_MATCH_COLOR, create_axes, plot_cmc, render_png
from reidzoo.reports.sheet import WORD_COLORS, Sheet
from reidzoo.runtime.devices import Runtime
from reidzoo.runtime.files import write_bytes

EMBEDDING_QUERY_COUNT, PAIR_QUERY_COUNT = 256, 24  # random queries that are scored against the whole gallery
RANKED_LIST_COUNT, RANKED_LIST_LENGTH = 4, 10  # that many lists of random queries, and as many of failures
MAP_IMAGE_COUNT = 8
TSNE_IDENTITY_COUNT, TSNE_POINT_COUNT = 20, 500
ATTENTION_PAIR_COUNT, CAPTION_LINE_LENGTH = 6, 44  # the second in characters
DISTANCE_TITLES = {"cosine": "Cosine distance", "euclidean": "Euclidean distance"}


@dataclass(frozen=True)
class _ScoredQueries:
    """The RANKED_LIST_COUNT queries with the lowest AP, then random ones, scored against the whole gallery."""

    dataset: Dataset
    queries: np.ndarray  # rows of the test table
    gallery: np.ndarray
    scores: np.ndarray  # [queries, gallery], with minus infinity for junk

    @cached_property
    def is_match(self) -> np.ndarray:
        return self.dataset.test.identity[self.queries, None] == self.dataset.test.identity[self.gallery]


@torch.no_grad()
def draw_visualizations(
    directory: Path,
    model: ReidModel,
    dataset: Dataset,
    encoded: Sequence[EncodedRows],
    scorer: Scorer | str,
    metrics: Metrics,
    runtime: Runtime,
) -> None:
    """Write a PNG file for each visualization that applies to `model`.

    Args:
        directory: Where to write the files.
        model: The model that was evaluated.
        dataset: The dataset that it was evaluated on.
        encoded: The model's outputs for the test images, and for any captions.
        scorer: The name of the metric, or the model's scorer.
        metrics: The result under the dataset's main protocol.
        runtime: The device and precision to run the model with.
    """
    unreranked = metrics.plain or metrics
    curves = {model.name: unreranked.cmc} | ({"re-ranked": metrics.cmc} if metrics.plain else {})
    sample = _score_sampled_queries(dataset, encoded, scorer, unreranked)
    images = {
        "cmc": plot_cmc(curves),
        "ranked_lists": _draw_ranked_lists(sample, model),
        "maps": _draw_maps(sample, model, runtime),
        "distances": _plot_distances(sample, DISTANCE_TITLES.get(str(scorer), "Score, negated")),
    }
    if "embedding" in encoded[0].outputs:
        images["tsne"] = _plot_tsne(dataset, encoded)
    if model.compute_attention is not None:
        images["attention"] = _draw_attention(dataset, model, model.compute_attention, runtime)
    directory.mkdir(exist_ok=True)
    for name, data in images.items():
        write_bytes(directory / f"{name}.png", data)


def _score_sampled_queries(
    dataset: Dataset, encoded: Sequence[EncodedRows], scorer: Scorer | str, metrics: Metrics
) -> _ScoredQueries:
    protocol, per_query = dataset.protocols[0], (metrics.trials or [metrics])[0].per_query
    trial = protocol.trials[0]
    candidates, failures = trial.query, trial.query[:0]
    if per_query is not None and not protocol.pool_queries:
        matched = np.flatnonzero(per_query.precision > 0)
        candidates = trial.query[matched]
        failures = candidates[per_query.precision[matched].argsort()[:RANKED_LIST_COUNT]]
    query_count = EMBEDDING_QUERY_COUNT if isinstance(scorer, str) else PAIR_QUERY_COUNT
    random_queries = np.random.default_rng(0).permutation(candidates)[:query_count]
    failures = np.resize(failures if len(failures) else random_queries, RANKED_LIST_COUNT)
    queries = np.concatenate([failures, random_queries])
    return _ScoredQueries(dataset, queries, trial.gallery, score_queries(dataset, queries, encoded, encoded, scorer))


@torch.no_grad()
def score_queries(
    dataset: Dataset,
    queries: np.ndarray,
    encoded_queries: Sequence[EncodedRows],
    encoded_gallery: Sequence[EncodedRows],
    scorer: Scorer | str,
) -> np.ndarray:
    """Score the test rows `queries` against the main protocol's first gallery: `[queries, gallery]`, -inf for junk."""
    protocol, trial = dataset.protocols[0], dataset.protocols[0].trials[0]
    query_outputs = select_rows(*find_encoded_rows(encoded_queries, queries))
    outputs, rows = find_encoded_rows(encoded_gallery, trial.gallery)
    tiles = [_compute_scores(scorer, query_outputs, select_rows(outputs, tile)).cpu() for tile in rows.split(2048)]
    scores = torch.cat(tiles, dim=1).numpy()
    scores[protocol.junk.between(dataset.test.take(queries), dataset.test.take(trial.gallery))] = -np.inf
    return scores


def _compute_scores(scorer: Scorer | str, queries: Outputs, gallery: Outputs) -> Tensor:
    """Return negated distances. Unlike the evaluator's scores, they are comparable between queries."""
    if scorer == "euclidean":
        return -torch.cdist(queries["embedding"], gallery["embedding"])
    if scorer == "cosine":
        return METRICS["cosine"]({"embedding": normalize(queries["embedding"])}, gallery) - 1
    return (METRICS[scorer] if isinstance(scorer, str) else scorer)(queries, gallery).float()


def _plot_distances(sample: _ScoredQueries, x_label: str) -> bytes:
    figure, axes = create_axes("Distances", x_label, "Density")
    distances, is_match = -sample.scores[RANKED_LIST_COUNT:], sample.is_match[RANKED_LIST_COUNT:]  # random queries only
    is_valid = np.isfinite(distances)
    value_range = float(distances[is_valid].min()), float(distances[is_valid].max())
    for label, mask, color in (
        ("Same identity", is_match, TRUE_MATCH_COLOR),
        ("Different", ~is_match, FALSE_MATCH_COLOR),
    ):
        if (values := distances[mask & is_valid]).size:
            histogram = np.histogram(values, 50, value_range, density=True)
            axes.stairs(*histogram, fill=True, alpha=0.5, color=color, label=label)
    axes.legend(frameon=False)
    return render_png(figure)


def _plot_tsne(dataset: Dataset, encoded: Sequence[EncodedRows]) -> bytes:
    from sklearn.manifold import TSNE

    test, generator = dataset.test, np.random.default_rng(0)
    query_identities = np.unique(test.identity[dataset.protocols[0].trials[0].query])
    identities = generator.permutation(query_identities)[:TSNE_IDENTITY_COUNT]
    row_groups = [part.rows[np.isin(test.identity[part.rows], identities)] for part in encoded]
    row_groups = [generator.permutation(rows)[: TSNE_POINT_COUNT // len(encoded)] for rows in row_groups]
    embeddings = torch.cat([select_rows(*find_encoded_rows(encoded, rows))["embedding"] for rows in row_groups])
    rows = np.concatenate(row_groups)
    tsne = TSNE(perplexity=min(20, len(rows) - 1), init="random", random_state=0)
    points = tsne.fit_transform(normalize(embeddings).cpu().numpy())

    figure, axes = create_axes(f"t-SNE of {len(identities)} identities, one color each")
    colors = colormaps["tab20"](np.unique(test.identity[rows], return_inverse=True)[1])
    for modality in np.unique(test.modality[rows]):
        mask, label = test.modality[rows] == modality, Modality(modality).name.lower()
        axes.scatter(points[mask, 0], points[mask, 1], s=14, c=colors[mask], marker="o^x"[modality], label=label)
    if test.modality.any():
        axes.legend(frameon=False, ncols=2, loc="upper center", bbox_to_anchor=(0.5, 0))
    axes.set_axis_off()
    return render_png(figure)


def _draw_ranked_lists(sample: _ScoredQueries, model: ReidModel) -> bytes:
    test, list_count = sample.dataset.test, min(2 * RANKED_LIST_COUNT, len(sample.queries))
    titles = {
        0: "Queries with the lowest AP",
        RANKED_LIST_COUNT: "Random queries. True matches are green, false ones red",
    }
    sheet = Sheet(model.preprocessing.size, list_count + 1, RANKED_LIST_LENGTH + 2)
    for index, query in enumerate([*range(RANKED_LIST_COUNT, list_count), *range(RANKED_LIST_COUNT)]):
        line = index + 0.35 * (1 + (query < RANKED_LIST_COUNT))  # below one title or two
        if query in titles:
            sheet.draw_text(line - 0.62, -0.45, titles[query], "left", 9)
        ranking = np.argsort(-sample.scores[query], kind="stable")[:RANKED_LIST_LENGTH]
        matches = [
            (sample.gallery[item], TRUE_MATCH_COLOR if sample.is_match[query, item] else FALSE_MATCH_COLOR)
            for item in ranking
            if np.isfinite(sample.scores[query, item])
        ]
        for column, (row, color) in enumerate([(sample.queries[query], None), *matches]):
            if test.modality[row] != Modality.TEXT:
                sheet.draw_image(line, column + 0.5 * bool(column), sheet.load_thumbnail(test.source[row]), color)
            elif column:
                sheet.draw_image(line, column + 0.5, np.full((1, 1, 3), 255), color)
                sheet.draw_text(line, column + 0.5, textwrap.fill(test.source[row], 12, max_lines=8), size=5)
            else:
                sheet.draw_text(line, 0.6, textwrap.fill(test.source[row], 38, max_lines=5), "right")
    return render_png(sheet.figure)


def _draw_maps(sample: _ScoredQueries, model: ReidModel, runtime: Runtime) -> bytes:
    test = sample.dataset.test
    has_image_queries = test.modality[sample.queries[0]] in IMAGE_MODALITIES
    candidates = sample.queries[RANKED_LIST_COUNT:] if has_image_queries else sample.gallery
    rows = np.random.default_rng(0).permutation(candidates)[:MAP_IMAGE_COUNT]
    (batch,) = build_loader(model, test, sample.dataset.name, runtime).iter_batches([rows])
    maps = model.eval().to(runtime.device).maps(batch)
    sheet = Sheet(model.preprocessing.size, 1 + len(maps), len(rows))
    for column, row in enumerate(batch.row.tolist()):
        sheet.draw_image(0, column, image := sheet.load_thumbnail(test.source[row]))
        for line, values in enumerate(maps.values(), start=1):
            sheet.draw_image(line, column, _apply_heatmap(image, values[column]))
    for line, title in enumerate(["image", *maps]):
        sheet.draw_text(line, -0.6, title, "right")
    return render_png(sheet.figure)


def _apply_heatmap(image: np.ndarray, values: Tensor) -> np.ndarray:
    """Darken `image` where `values` is low. A binary mask is used as it is; other maps are scaled to their range."""
    heatmap = values.float().cpu().numpy()
    is_mask = np.isin(heatmap, (0, 1)).all()
    heatmap = heatmap if is_mask else (heatmap - heatmap.min()) / (np.ptp(heatmap) or 1)
    resampling = Image.Resampling.NEAREST if is_mask else Image.Resampling.BILINEAR
    heatmap = np.asarray(Image.fromarray(heatmap).resize(image.shape[1::-1], resampling))
    return (image * (0.15 + 0.85 * heatmap[..., None])).astype(np.uint8)


def _draw_attention(
    dataset: Dataset, model: ReidModel, compute_attention: Callable[[str, Batch], Attention], runtime: Runtime
) -> bytes:
    """Draw a few random captions, each with the image that it describes, or else with another of its identity."""
    test, loader = dataset.test, build_loader(model, dataset.test, dataset.name, runtime)
    images, captions = test.find_rows(*IMAGE_MODALITIES), test.find_rows(Modality.TEXT)
    captions = captions[np.isin(test.identity[captions], test.identity[images])]
    pairs, paths, attentions = test.extras.get(PAIR, test.identity), [], []
    model.eval().to(runtime.device)
    for caption in np.random.default_rng(0).permutation(captions)[:ATTENTION_PAIR_COUNT]:
        matches = images[test.identity[images] == test.identity[caption]]
        row = matches[(pairs[matches] == pairs[caption]).argmax()]
        (batch,) = loader.iter_batches([np.array([row])])
        paths.append(test.source[row])
        attentions.append(compute_attention(test.source[caption], batch))

    map_count = max((len(attention.region_maps) for attention in attentions), default=0)
    line_height = 1.35 if map_count else 1  # with room for the maps' titles
    sheet = Sheet(model.preprocessing.size, line_height * max(1, len(paths)), map_count + 4, zoom=2)
    for index, (path, attention) in enumerate(zip(paths, attentions, strict=True)):
        line = index * line_height
        sheet.draw_image(line, 0, image := sheet.load_thumbnail(path))
        for column, (title, values) in enumerate(attention.region_maps.items(), start=1):
            sheet.draw_image(line, column, _apply_heatmap(image, values))
            # The map is scaled to its range, which would otherwise hide that weights are almost uniform.
            value_range = f"\n{values.min():.3f} to {values.max():.3f}" if values.is_floating_point() else ""
            sheet.draw_label(line, column, textwrap.fill(title, 18, max_lines=2) + value_range)
        sheet.draw_words(line, map_count + 1, attention.words, attention.word_weights, CAPTION_LINE_LENGTH)
    if label := next((attention.word_weight_label for attention in attentions if attention.word_weights), None):
        colorbar_axes = sheet.axes.inset_axes((0.35, -0.02, 0.5, 0.012))
        sheet.figure.colorbar(ScalarMappable(cmap=WORD_COLORS), colorbar_axes, orientation="horizontal", label=label)
    return render_png(sheet.figure)
