"""The evaluator: computes a protocol's metrics from a model's outputs for the rows of a test table."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reidzoo.core.batch import Outputs, Scorer
from reidzoo.core.junk import Columns
from reidzoo.core.samples import Protocol, SampleTable, Trial, require_several_identities
from reidzoo.evaluation.blocks import build_block_scorer, mask_junk, select_rows
from reidzoo.evaluation.counting import Ranks
from reidzoo.evaluation.metrics import Averaging, Metrics
from reidzoo.evaluation.ranks import BlockScorer, BlockSizes, compute_match_ranks
from reidzoo.evaluation.reranking import Reranker
from reidzoo.evaluation.scorers import METRICS
from reidzoo.runtime.allocator import reuse_memory
from reidzoo.runtime.console import create_progress_bar
from reidzoo.runtime.distributed import SINGLE_PROCESS, World

# A GPU synchronizes with the host for each tile, so its tiles are larger.
BLOCK_SIZES = {"cpu": BlockSizes(), "cuda": BlockSizes(tile_size=16384)}
PAIR_BLOCK_SIZES = BlockSizes(query_count=512, tile_size=256)  # a model's scorer can be slow and use large outputs


class EncodedRows(NamedTuple):
    """A model's outputs for some rows of a table.

    Attributes:
        rows: `[row_count]` ascending indices in the table.
        outputs: Tensors by name, each `[row_count, ...]`.
    """

    rows: np.ndarray
    outputs: Outputs


def find_encoded_rows(parts: Sequence[EncodedRows], rows: np.ndarray) -> tuple[Outputs, Tensor]:
    """Return the outputs of the part that contains the table's `rows`, and their indices in those outputs."""
    part = next(part for part in parts if rows[0] in part.rows)
    device = next(iter(part.outputs.values())).device
    return part.outputs, torch.as_tensor(np.searchsorted(part.rows, rows), device=device)


def score_protocol(
    parts: Sequence[EncodedRows],
    scorer: Scorer | str,
    table: SampleTable,
    protocol: Protocol,
    averaging: Averaging,
    reranker: Reranker | None = None,
    world: World = SINGLE_PROCESS,
) -> Metrics:
    """Return the mean of the metrics of a protocol's trials.

    Args:
        parts: The encoded rows of `table`. A trial's queries must lie in one part, and so must its gallery.
        scorer: A model's pairwise scorer, or the name of a metric between embeddings.
        table: The test table.
        protocol: The trials and the junk rule.
        averaging: How AP is computed, and whether unmatched queries count.
        reranker: If set, the result is the re-ranked one, and its `plain` is the one without re-ranking.
        world: The processes that divide the queries among them.
    """
    device = next(iter(parts[0].outputs.values())).device

    def score_trial(trial: Trial, reranker: Reranker | None) -> Metrics:
        queries, gallery = table.take(trial.query), table.take(trial.gallery)
        query_outputs, query_rows = find_encoded_rows(parts, trial.query)
        gallery_outputs, gallery_rows = find_encoded_rows(parts, trial.gallery)
        if protocol.pool_queries:
            query_outputs, queries = _pool_queries(select_rows(query_outputs, query_rows), queries)
            query_rows = torch.arange(len(queries), device=device)
        labels = protocol.junk.select_columns(queries), protocol.junk.select_columns(gallery)
        inputs = query_outputs, gallery_outputs, gallery_rows, query_rows
        if isinstance(scorer, str):
            if reranker is None:
                block_scorer = build_block_scorer(METRICS[scorer], *inputs)
            else:
                features = query_outputs["embedding"][query_rows], gallery_outputs["embedding"][gallery_rows]
                block_scorer = build_reranking_scorer(reranker, *features, scorer, device)
            return compute_metrics(block_scorer, *labels, protocol, averaging, device, world=world)

        pair_count = len(queries) * len(gallery) // world.size
        with create_progress_bar(f"scoring {protocol.name}", pair_count, "pair") as progress:

            def score_with_progress(block: Outputs, tile: Outputs) -> Tensor:
                scores = scorer(block, tile)
                progress.update(scores.numel())
                return scores

            block_scorer = build_block_scorer(score_with_progress, *inputs)
            return compute_metrics(block_scorer, *labels, protocol, averaging, device, PAIR_BLOCK_SIZES, world)

    baseline = Metrics.from_trials([score_trial(trial, None) for trial in protocol.trials])
    if reranker is None:
        return baseline
    reranked = Metrics.from_trials([score_trial(trial, reranker) for trial in protocol.trials])
    return replace(reranked, plain=baseline, rerank=reranker.describe())


def build_reranking_scorer(
    reranker: Reranker, queries: Tensor, gallery: Tensor, metric: str, device: torch.device
) -> BlockScorer:
    """Call `reranker.scorer` on float32 copies of the features on `device`, without autocast or gradients."""
    with reuse_memory(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        return reranker.scorer(queries.to(device, torch.float32), gallery.to(device, torch.float32), metric)


def compute_metrics(
    scorer: BlockScorer,
    query_columns: Columns,
    gallery_columns: Columns,
    protocol: Protocol,
    averaging: Averaging,
    device: torch.device,
    block_sizes: BlockSizes | None = None,
    world: World = SINGLE_PROCESS,
) -> Metrics:
    """Return the metrics of one trial.

    Args:
        scorer: Gives the scores by query index and gallery index.
        query_columns: The `[query_count]` label columns that `protocol.junk` reads, including `identity`.
        gallery_columns: The same columns for the gallery.
        protocol: The junk rule and the CMC unit. Its trials are not used.
        averaging: How AP is computed, and whether unmatched queries count.
        device: The device to rank on.
        block_sizes: The default depends on `device`.
        world: The processes that divide the queries among them.
    """
    query_labels, gallery_labels = query_columns["identity"], gallery_columns["identity"]
    query_count = len(query_labels)
    identities = np.unique(np.concatenate([query_labels, gallery_labels]), return_inverse=True)[1]
    require_several_identities(identities[query_count:])
    # Identities that no query has are numbered last, so that they stay out of the tiles that contain matches.
    identities = identities + ~np.isin(identities, identities[:query_count]) * (identities.max() + 1)
    query_identities, gallery_identities = torch.as_tensor(identities, device=device).tensor_split([query_count])
    scorer = mask_junk(scorer, protocol.junk.encode(query_columns, gallery_columns), device)

    with reuse_memory(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        local_rows = torch.arange(query_count, device=device).tensor_split(world.size)[world.rank]
        blocks = compute_match_ranks(
            lambda rows: scorer(local_rows[rows]),
            query_identities[local_rows],
            gallery_identities,
            protocol.cmc_unit,
            block_sizes or BLOCK_SIZES[device.type],
        )
        local_ranks = [
            Ranks(
                local_rows[block.query_rows].cpu(),
                block.match_counts.cpu(),
                block.match_ranks.cpu(),
                block.cmc_ranks.cpu(),
            )
            for block in blocks
        ]
    return Metrics.from_ranks(
        chain(*world.all_gather_object(local_ranks)), query_labels, len(gallery_labels), averaging
    )


def _pool_queries(outputs: Outputs, table: SampleTable) -> tuple[Outputs, SampleTable]:
    """Average the embeddings of the rows that share an identity and a camera."""
    labels = np.stack([table.identity, table.get_camera_keys()], axis=1)
    _, first_rows, group = np.unique(labels, axis=0, return_index=True, return_inverse=True)
    embedding = outputs["embedding"]
    index = torch.as_tensor(group.ravel(), device=embedding.device)
    sums = embedding.new_zeros(len(first_rows), embedding.shape[1]).index_add(0, index, embedding)
    return {"embedding": sums / torch.bincount(index)[:, None]}, table.take(first_rows)
