"""`evaluate features=`: scores stored features instead of a model, and writes the same files as any evaluation."""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field, field_validator
from torch.nn.functional import normalize

from reidzoo.config.overrides import Settings, parse_yaml
from reidzoo.config.schema import Config, Node, TestOptions
from reidzoo.core.arrays import Arrays
from reidzoo.core.batch import compute_identity_centers
from reidzoo.core.digests import compute_file_digests
from reidzoo.core.errors import ReidError, format_items, make_unknown_name_error
from reidzoo.core.junk import CLOTHES_ID
from reidzoo.core.options import File, Options
from reidzoo.core.registry import DATASETS, MODELS, RERANKERS
from reidzoo.core.samples import IMAGE_MODALITIES, Dataset, Modality, SampleTable, Trial
from reidzoo.datasets.leakage import exclude_training_identities
from reidzoo.datasets.path_matching import match_paths
from reidzoo.datasets.summary import describe_dataset, find_unmatched_queries
from reidzoo.evaluation.arrays import PROTOCOLS, evaluate
from reidzoo.evaluation.evaluator import EncodedRows
from reidzoo.evaluation.metrics import EUCLIDEAN, Metrics
from reidzoo.inference.scoring import build_protocols_record, score_protocols
from reidzoo.jobs.checks import require_known_trial, require_unseen_split
from reidzoo.jobs.data import read_test_dataset, require_test_split
from reidzoo.jobs.run_directory import build_run_record, claim_run_directory, write_identity_summaries
from reidzoo.jobs.stored_features import PathFeatures, parse_labeled_features, parse_path_features, read_feature_arrays
from reidzoo.runtime.devices import Runtime
from reidzoo.runtime.distributed import initialize_world
from reidzoo.runtime.files import write_json, write_text
from reidzoo.runtime.run_files import CONFIG, METRICS, RECORD
from reidzoo.zoo.weights import Weights

log = logging.getLogger(__name__)

MODEL_NAME = "features"  # in place of a model's name in the run's files
LABELED_DATASET_NAME = "arrays"  # in place of a dataset's name, for a file with its own labels


class FeaturesOptions(Options):
    """The settings of `evaluate features=`.

    Attributes:
        features: The file, or several files from one model, such as one per modality.
        dataset: The dataset whose images the paths name. A file with labels takes none.
        protocol: For a file with labels, one of the protocols of `evaluate`. The default is "cross_camera".
        rerank: The re-ranking method and its settings.
        test: `metric`, `ap` and `unmatched`.
        device: The device to rank on.
        output: The run directory.
    """

    features: list[File] = Field(min_length=1)
    dataset: Node = Field(default_factory=dict)
    protocol: str | None = None
    rerank: Node = Field(default_factory=dict)
    test: TestOptions = TestOptions()
    device: str = "auto"
    output: str | None = None

    @field_validator("features", mode="before")
    @classmethod
    def _parse_file_list(cls, files: Any) -> Any:
        if isinstance(files, str) and files.startswith("[") and files.endswith("]"):  # the command line passes text
            return parse_yaml(files, f"features={files}")
        files = files if isinstance(files, list | tuple) else [files]
        return [os.fspath(file) if isinstance(file, os.PathLike) else file for file in files]


def evaluate_features(overrides: Settings) -> Metrics:
    """Run `evaluate_model(features=...)` with the nested `overrides`. Under torchrun, only rank 0 computes."""
    return initialize_world().run_on_rank_zero(lambda: _run_evaluation(overrides))


def _run_evaluation(overrides: Settings) -> Metrics:
    options, config = _parse_settings(overrides)
    runtime, files = Runtime.choose(config.device, "fp32"), [Path(file) for file in options.features]
    contents = {file: read_feature_arrays(file) for file in files}
    if all({"features", "paths"} <= arrays.keys() for arrays in contents.values()):
        if options.protocol is not None:
            raise ReidError(f"{files[0]} has paths, so dataset= determines the protocols. Remove protocol=.")
        sources = [parse_path_features(file, arrays) for file, arrays in contents.items()]
        sources.sort(key=lambda source: not source.training_hashes)  # the first one describes the model
        dataset, compute_metrics = _prepare_path_features(sources, overrides, config, runtime)
        trained_on = sources[0].trained_on.name
    else:
        if len(files) > 1:
            raise ReidError("several files in features= must each have the arrays `features` and `paths`.")
        queries, gallery = parse_labeled_features(files[0], contents[files[0]])
        if config.dataset:
            raise ReidError(f"{files[0]} has its own labels and no paths. Remove dataset=.")
        dataset, compute_metrics = _prepare_labeled_features(queries, gallery, options.protocol, config, runtime)
        trained_on = None

    dataset_node = {"name": dataset.name} | config.dataset | ({"root": dataset.root} if dataset.root else {})
    config = config.model_copy(update={"dataset": dataset_node})
    with claim_run_directory(config, "evaluate") as directory:
        log.info("Evaluating %s on %s", format_items(files), runtime.device)
        metrics = compute_metrics()
        run_record = build_run_record("evaluate", overrides, config.seed, dataset, runtime)
        write_json(directory / RECORD, run_record | {"code": {}, "weights": _compute_files_digest(files)})
        write_text(directory / CONFIG, config.model_copy(update={"output": str(directory.resolve())}).to_yaml())
        write_identity_summaries(directory, metrics)
        record: dict[str, Any] = build_protocols_record(metrics, dataset, config) | {
            "model": MODEL_NAME,
            "label": files[0].stem,
            "model_variant": "",
            "departures": [],
            "trained_on": trained_on,
            "checkpoint": config.weights,
            "metric": config.test.metric,
            "precision": runtime.precision,
        }
        unknown_values = dict.fromkeys(("flip", "parameters", "images_per_second", "peak_memory_gb"))
        write_json(directory / METRICS, record | unknown_values)
        log.info("Wrote %s", directory / METRICS)
    (_, main_metrics), *other_metrics = metrics.items()
    return replace(main_metrics, others=dict(other_metrics))


def _parse_settings(overrides: Settings) -> tuple[FeaturesOptions, Config]:
    unused_keys = [key for key in overrides if key in Config.model_fields and key not in FeaturesOptions.model_fields]
    options = FeaturesOptions.parse({key: value for key, value in overrides.items() if key not in unused_keys})
    unused_keys += [f"test.{key}" for key in sorted(options.test.model_fields_set - {"metric", "ap", "unmatched"})]
    if unused_keys:
        raise ReidError(f"features= is scored without a model, so {unused_keys[0]}= has no effect. Remove one of them.")
    config = Config(
        model={"name": MODEL_NAME},
        weights=options.features[0],
        dataset=options.dataset and DATASETS.fill_defaults(options.dataset),
        rerank=RERANKERS.fill_defaults({**options.rerank, "name": options.rerank.get("name") or "none"}, "rerank"),
        test=options.test,
        device=options.device,
        precision="fp32",
        output=options.output,
    )
    return options, config


def _prepare_path_features(
    sources: Sequence[PathFeatures], overrides: Settings, config: Config, runtime: Runtime
) -> tuple[Dataset, Callable[[], dict[str, Metrics]]]:
    """Check the files against the dataset. Return the dataset, and a function that computes its metrics."""
    first = sources[0]
    if any((source.model, source.features.shape[1]) != (first.model, first.features.shape[1]) for source in sources):
        raise ReidError("the files in features= come from different models. Compute them all with one model.")
    is_normalized = first.model is not None
    if is_normalized and config.test.metric != "cosine":
        raise ReidError(
            f"`reidzoo embed` normalized the features in {first.file}, and test.metric={config.test.metric} needs "
            "their lengths. Remove test.metric=, or evaluate the model with weights=."
        )
    dataset = read_test_dataset(config)
    require_test_split(dataset)
    dataset = _exclude_leakage(dataset, first, overrides)
    log.info("%s", describe_dataset(dataset))
    for protocol in dataset.protocols:
        find_unmatched_queries(dataset.test, protocol)

    def gather_features(table: SampleTable) -> torch.Tensor:
        return torch.from_numpy(_gather_features(sources, table, dataset.list_image_paths())).to(runtime.device)

    trials = [trial for protocol in dataset.protocols for trial in protocol.trials]
    rows = np.unique(np.concatenate([split for trial in trials for split in (trial.query, trial.gallery)]))
    encoded = [EncodedRows(rows, {"embedding": gather_features(dataset.test.take(rows))})]
    reranker = RERANKERS.build(config.rerank)
    if reranker is not None and reranker.needs_training_centers:
        if not len(train := dataset.train.take(dataset.train.find_rows(*IMAGE_MODALITIES))):
            raise ReidError(f"rerank={reranker.name} needs training identities, and {dataset.name} has none.")
        try:
            features = normalize(gather_features(train))
        except ReidError as error:
            raise ReidError(f"rerank={reranker.name} needs the features of the training images too: {error}") from None
        identities = torch.as_tensor(train.identity, device=runtime.device)
        reranker = reranker.bind_training_centers(compute_identity_centers(features, identities))

    def compute_metrics() -> dict[str, Metrics]:
        metrics = score_protocols(encoded, config.test.metric, dataset, config, reranker, runtime.world)
        # Normalized features cannot give the baseline of Euclidean distance on raw features.
        return {
            name: scores for name, scores in metrics.items() if not (is_normalized and name.endswith(f".{EUCLIDEAN}"))
        }

    return dataset, compute_metrics


def _exclude_leakage(dataset: Dataset, source: PathFeatures, overrides: Settings) -> Dataset:
    """Apply the checks of `evaluate weights=` to what the file records of its model's training set."""
    weights = Weights(
        {},
        {},
        source.trained_on,
        file=source.file,
        source=f"the model of {source.file}",
        training_hashes=source.training_hashes,
    )
    dataset = exclude_training_identities(dataset, source.training_hashes)
    require_unseen_split(weights, dataset)
    require_known_trial(weights, dataset, overrides)
    if dataset.is_holdout and not source.training_hashes:
        log.warning(
            "%s does not record its model's training images, and this test was held out from the training split of "
            "%s. The scores are valid only if the model was not trained on those identities.",
            source.file,
            dataset.name,
        )
    return dataset


def _gather_features(sources: Sequence[PathFeatures], table: SampleTable, dataset_paths: Sequence[str]) -> np.ndarray:
    """Return the stored features of the rows of `table`, as float32 `[len(table), embedding_dim]`."""
    features = np.empty((len(table), sources[0].features.shape[1]), np.float32)
    for modality in map(Modality, np.unique(table.modality)):
        rows, selected = table.find_rows(modality), _select_sources(sources, modality)
        stored_paths = [path for source in selected for path in source.paths]
        file_names = format_items(source.file for source in selected)
        if modality == Modality.TEXT:
            indices = _match_captions(table.source[rows].tolist(), stored_paths, file_names)
        else:
            indices = match_paths(table.source[rows].tolist(), dataset_paths, stored_paths, file_names)
            digests = np.concatenate([source.digests for source in selected])[indices]
            if (is_changed := (digests != 0) & (digests != table.take(rows).compute_image_digests())).any():
                raise ReidError(
                    f"{is_changed.sum():,} images differ from those that {file_names} was computed from: "
                    f"{format_items(table.source[rows[is_changed]])}. Check dataset=, or run `reidzoo embed` again."
                )
        for source in selected:
            is_in_source = (indices >= 0) & (indices < len(source.paths))
            features[rows[is_in_source]] = source.features[indices[is_in_source]]
            indices = indices - len(source.paths)
    return features


def _select_sources(sources: Sequence[PathFeatures], modality: Modality) -> list[PathFeatures]:
    """Select the files that were encoded as `modality`. With one image stem, any image modality serves."""
    selected = [source for source in sources if source.modality in (None, modality)]
    if sources[0].model and modality != Modality.TEXT and not _has_infrared_stem(sources[0].model["options"]["name"]):
        selected = selected or [source for source in sources if source.modality != Modality.TEXT]
    if not selected:
        setting = (
            "sentences=FILE" if modality == Modality.TEXT else f"images=DIRECTORY modality={modality.name.lower()}"
        )
        raise ReidError(
            f"the dataset has {modality.name.lower()} rows, and no file in features= has any. Run `reidzoo embed` with "
            f"{setting} too, and list both files, as in 'features=[first.npz,second.npz]'."
        )
    return selected


def _has_infrared_stem(model_name: str) -> bool:
    """A model whose plugin is not installed may have one."""
    is_registered = model_name in MODELS.list_summaries()
    return not is_registered or Modality.INFRARED in getattr(MODELS.get_factory(model_name), "modalities", Modality)


def _match_captions(captions: list[str], sentences: list[str], file_names: str) -> np.ndarray:
    indices = {sentence.strip(): index for index, sentence in enumerate(sentences)}
    if missing := [repr(caption) for caption in captions if caption.strip() not in indices]:
        raise ReidError(
            f"{file_names} has no row for {len(missing):,} of the {len(captions):,} captions: {format_items(missing)}. "
            "Add rows that have the captions' text in `paths`."
        )
    return np.array([indices[caption.strip()] for caption in captions])


def _prepare_labeled_features(
    queries: Arrays, gallery: Arrays, protocol_name: str | None, config: Config, runtime: Runtime
) -> tuple[Dataset, Callable[[], dict[str, Metrics]]]:
    """Return a dataset of the labels, which identifies the test in reports, and a function that scores it."""
    if (name := protocol_name or "cross_camera") not in PROTOCOLS:
        raise make_unknown_name_error("protocol", name, PROTOCOLS)
    reranker = RERANKERS.build(config.rerank)
    if reranker is not None and reranker.needs_training_centers:
        raise ReidError(f"rerank={reranker.name} needs the training images' features, with paths and dataset=.")
    extra_names = {CLOTHES_ID}.intersection(PROTOCOLS[name].junk.list_column_names())
    if not all(extra_names <= columns.keys() for columns in (queries, gallery)):
        raise ReidError(f"protocol={name} needs the arrays query_clothes_ids and gallery_clothes_ids in features=.")
    query_table, gallery_table = (
        SampleTable(
            np.full(len(columns["identity"]), "", object),
            columns["identity"],
            columns.get("camera"),
            np.full(len(columns["identity"]), Modality.VISIBLE),
            {extra_name: columns[extra_name] for extra_name in extra_names},
        )
        for columns in (queries, gallery)
    )
    test = SampleTable.concatenate([query_table, gallery_table])
    protocol = replace(PROTOCOLS[name], trials=[Trial(*np.split(np.arange(len(test)), [len(query_table)]))])
    if test.camera is None and name == "cross_camera":
        protocol = replace(protocol, name="no_cameras")

    def compute_metrics() -> dict[str, Metrics]:
        metrics = evaluate(
            queries["features"],
            gallery["features"],
            query_table.identity,
            gallery_table.identity,
            query_table.camera,
            gallery_table.camera,
            config.test.metric,
            name,
            reranker,
            query_columns=query_table.extras,
            gallery_columns=gallery_table.extras,
            ap=config.test.ap,
            unmatched=config.test.unmatched,
            device=runtime.device,
        )
        return {protocol.name: metrics}

    return Dataset(LABELED_DATASET_NAME, test.take(np.arange(0)), test, [protocol]), compute_metrics


def _compute_files_digest(files: Sequence[Path]) -> str:
    return hashlib.sha256(compute_file_digests(map(str, files)).tobytes()).hexdigest()[:16]
