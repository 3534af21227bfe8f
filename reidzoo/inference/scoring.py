"""Evaluate a model on a dataset's test protocols, and describe the result for `metrics.json`."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from reidzoo.config.schema import Config
from reidzoo.core.batch import Scorer, compute_identity_centers
from reidzoo.core.model import ReidModel
from reidzoo.core.registry import RERANKERS
from reidzoo.core.samples import IMAGE_MODALITIES, Dataset, Modality, Protocol
from reidzoo.datasets.summary import format_protocol_title
from reidzoo.evaluation.evaluator import EncodedRows, score_protocol
from reidzoo.evaluation.metrics import EUCLIDEAN, EUCLIDEAN_LABEL, Averaging, Metrics
from reidzoo.evaluation.reranking import Reranker
from reidzoo.inference.backends.torch_backend import get_pair_scorer
from reidzoo.inference.encoding import build_loader, copy_for_inference, encode_rows
from reidzoo.inference.fusion import fuse_modules
from reidzoo.runtime.devices import Runtime
from reidzoo.runtime.distributed import World
from reidzoo.runtime.run_files import FORMAT
from reidzoo.zoo.papers import load_paper_figures


@dataclass(frozen=True)
class EvaluationResult:
    """What `score_model` measured.

    Attributes:
        metrics: By protocol name, the main protocol first, followed by any `PROTOCOL.euclidean` entries.
        encoded: The outputs of the images, followed by those of any captions.
        images_per_second: The throughput from image files to outputs.
        parameters: The model's parameter count before fusion.
        selected_epoch: The epoch that validation selected, if any, as `metrics.json` stores it.
        departures: How the run differs from the model's paper.
    """

    metrics: dict[str, Metrics]
    encoded: list[EncodedRows]
    images_per_second: float
    parameters: int
    selected_epoch: dict[str, Any] | None = None
    departures: Sequence[str] = ()


def score_model(
    model: ReidModel,
    dataset: Dataset,
    config: Config,
    runtime: Runtime,
    cameras_of: str = "",
    fuse_in_place: bool = False,
) -> EvaluationResult:
    """Encode each test row that some trial uses, once, and compute the metrics of every protocol.

    Args:
        model: The model to evaluate.
        dataset: Supplies the test table and its protocols.
        config: Supplies `test` and `rerank`.
        runtime: The device, the precision and the processes.
        cameras_of: The name of the dataset that the cameras belong to, if it is not `dataset.name`.
        fuse_in_place: Avoids a copy of `model`, but leaves it unusable for training or saving.
    """
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    model = fuse_modules(model) if fuse_in_place else copy_for_inference(model)
    trials = [trial for protocol in dataset.protocols for trial in protocol.trials]
    rows = np.unique(np.concatenate([split for trial in trials for split in (trial.query, trial.gallery)]))
    loader = build_loader(model, dataset.test, cameras_of or dataset.name, runtime)
    is_caption = dataset.test.modality[rows] == Modality.TEXT

    def encode(rows: np.ndarray) -> EncodedRows:
        return EncodedRows(rows, encode_rows(model, loader, runtime, config.test.batch_size, config.test.flip, rows))

    start_time = time.perf_counter()
    encoded = [encode(rows[~is_caption])]
    runtime.wait()
    images_per_second = len(encoded[0].rows) / (time.perf_counter() - start_time)
    if is_caption.any():
        encoded.append(encode(rows[is_caption]))

    scorer, reranker = get_pair_scorer(model, runtime) or config.test.metric, RERANKERS.build(config.rerank)
    if reranker is not None and reranker.needs_training_centers:
        centers = get_stored_centers(model)
        centers = compute_training_centers(model, dataset, runtime) if centers is None else centers
        reranker = reranker.bind_training_centers(centers)
    variant = _describe_variant(model, dataset)
    metrics = score_protocols(encoded, scorer, dataset, config, reranker, runtime.world, model.name, variant)
    return EvaluationResult(metrics, encoded, images_per_second, parameter_count)


def score_protocols(
    encoded: Sequence[EncodedRows],
    scorer: Scorer | str,
    dataset: Dataset,
    config: Config,
    reranker: Reranker | None,
    world: World,
    model_name: str = "",
    model_variant: str = "",
) -> dict[str, Metrics]:
    """Compute `EvaluationResult.metrics` from outputs, without a model.

    Args:
        encoded: The outputs of the test rows that the protocols use.
        scorer: A pair scorer, or the name of a metric.
        dataset: Supplies the test table and its protocols.
        config: Supplies `test.ap` and `test.unmatched`.
        reranker: The re-ranking method, or None.
        world: The processes that share the work.
        model_name: Adds Euclidean metrics for the protocols on which this model's paper reports them.
        model_variant: Appended to each title.
    """
    averaging = Averaging(ap=config.test.ap, unmatched=config.test.unmatched)
    needs_baseline = reranker is not None and reranker.needs_euclidean_baseline
    metrics, euclidean_metrics = {}, {}
    for protocol in dataset.protocols:
        title = format_protocol_title(dataset, protocol) + (model_variant and f" ({model_variant})")
        scores = score_protocol(encoded, scorer, dataset.test, protocol, averaging, reranker, world)
        metrics[protocol.name] = replace(scores, title=title)
        if scorer != EUCLIDEAN and (needs_baseline or _has_euclidean_paper_figure(model_name, dataset, protocol)):
            scores = score_protocol(encoded, EUCLIDEAN, dataset.test, protocol, averaging, None, world)
            title = ", ".join(filter(None, [title.strip(), EUCLIDEAN_LABEL]))
            euclidean_metrics[f"{protocol.name}.{EUCLIDEAN}"] = replace(scores, title=title)
    return metrics | euclidean_metrics


def compute_training_centers(model: ReidModel, dataset: Dataset, runtime: Runtime) -> Tensor:
    """Return `[identity_count, embedding_dim]`: the normalized mean of each training identity's unit embeddings."""
    rows = dataset.train.find_rows(*IMAGE_MODALITIES)
    loader = build_loader(model, dataset.train, dataset.trained_as or dataset.name, runtime)
    features = normalize(encode_rows(model, loader, runtime, rows=rows)["embedding"])
    return compute_identity_centers(features, torch.as_tensor(dataset.train.identity[rows], device=runtime.device))


def get_stored_centers(model: ReidModel) -> Tensor | None:
    """Return the identity centers that training stored in the model, or None."""
    return model.centres if model.stores_centers and model.centres.any() else None


def build_protocols_record(metrics: Mapping[str, Metrics], dataset: Dataset, config: Config) -> dict[str, Any]:
    """Build the part of `metrics.json` that needs no model: the main protocol at the top level, and the others below.

    Args:
        metrics: From `score_protocols`.
        dataset: The evaluated dataset.
        config: Supplies `test.ap` and `test.unmatched`.
    """

    def describe_protocol(protocol: Protocol) -> dict[str, Any]:
        trial, euclidean = protocol.trials[0], metrics.get(f"{protocol.name}.{EUCLIDEAN}")
        return metrics[protocol.name].to_dict() | {
            "protocol": protocol.name,
            "cmc_unit": protocol.cmc_unit,
            "published_as": protocol.published_as,
            "query": dataset.test.take(trial.query).describe_modalities(),
            "gallery": dataset.test.take(trial.gallery).describe_modalities(),
            **({EUCLIDEAN: euclidean.to_dict()} if euclidean else {}),
        }

    main, *others = map(describe_protocol, dataset.protocols)
    return main | {
        "other_protocols": others,
        "format": FORMAT,
        "dataset": dataset.name,
        "variant": dataset.variant,
        "ap": config.test.ap,
        "unmatched": config.test.unmatched,
        "rerank": "none",  # the top-level metrics are those before re-ranking
    }


def build_metrics_record(
    result: EvaluationResult, model: ReidModel, dataset: Dataset, config: Config, runtime: Runtime, checkpoint: str
) -> dict[str, Any]:
    """Build the content of `metrics.json`. `checkpoint` says which weights were evaluated."""
    return build_protocols_record(result.metrics, dataset, config) | {
        "model": model.name,
        "model_variant": _describe_variant(model, dataset),
        "departures": list(result.departures),
        "trained_on": model.trained_on.name,
        "checkpoint": checkpoint,
        **({"chosen": result.selected_epoch} if result.selected_epoch else {}),
        "metric": config.test.metric if model.scorer is None else "the model's scorer",
        "flip": config.test.flip,
        "precision": runtime.precision,
        "parameters": result.parameters,
        "images_per_second": result.images_per_second,
        "peak_memory_gb": runtime.get_peak_memory_gb(),
    }


def _has_euclidean_paper_figure(model_name: str, dataset: Dataset, protocol: Protocol) -> bool:
    key = model_name, dataset.name, dataset.variant, protocol.name, EUCLIDEAN
    return any(
        (figure.model, figure.dataset, figure.variant, figure.protocol, figure.metric) == key
        for figure in load_paper_figures()
    )


def _describe_variant(model: ReidModel, dataset: Dataset) -> str:
    return ", ".join(filter(None, [model.variant, dataset.pose_source * model.uses_keypoints]))
