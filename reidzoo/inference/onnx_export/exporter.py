"""Trace a model to ONNX, make the graph portable, verify it against torch, and write it."""

import io
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch.nn.functional import normalize

from reidzoo.core.errors import ReidError, import_optional_module, make_unknown_name_error
from reidzoo.core.model import ReidModel
from reidzoo.core.plugins import PluginSources, load_plugins
from reidzoo.core.samples import Modality, parse_image_modality
from reidzoo.inference.encoding import copy_for_inference
from reidzoo.inference.fusion import fuse_modules
from reidzoo.inference.graph import Embedder, trace_to_onnx
from reidzoo.inference.onnx_export.graph_inputs import TARGET_STATISTICS, ImageInput, TokenInput
from reidzoo.inference.onnx_export.portable_graph import PROBE_BATCH_SIZES, make_portable
from reidzoo.inference.traceability import VALUE_READS, OperationRecorder
from reidzoo.runtime.allocator import reuse_memory
from reidzoo.runtime.files import claim_new_file, require_new_file, write_atomically
from reidzoo.zoo.build import ModelSource, build_model, resolve_model
from reidzoo.zoo.checkpoint import ModelFingerprint

log = logging.getLogger(__name__)

FORMAT = 1
METADATA_KEY = "reidzoo.export"  # prefixed, since ultralytics turns every metadata key into an attribute
TRACED_BATCH_SIZE = 2
VERIFIED_BATCH_SIZES = (1, 3)
MIN_COSINE = 0.9995


@reuse_memory()
def export(
    weights: ModelSource,
    output: str | os.PathLike[str] = "model.onnx",
    *,
    target: str = "plain",
    modality: str = "visible",
    channels: str = "rgb",
    model: str | Mapping[str, Any] | None = None,
    plugins: PluginSources = None,
) -> Path:
    """Write a model as an ONNX file, after verifying it against torch. This needs the `export` extra.

    The graph maps `images` (`[batch, 3, height, width]` float32) or `tokens` (`[batch, length]` int64) to the
    unit-length embeddings `output0` (`[batch, embedding_dim]`). Its metadata key `reidzoo.export` describes the input.

    Args:
        weights: A model, or anything that `build_model` takes as `weights`.
        output: The `.onnx` file to write. It must not exist.
        target: The consumer. `"plain"` and `"ultralytics"` send values from 0 to 1, and `"boxmot"` sends them
            normalized with ImageNet's mean and std.
        modality: The branch to export: `"visible"`, `"infrared"` or `"text"`.
        channels: The channel order that the consumer sends: `"rgb"`, or `"bgr"` for OpenCV's.
        model: With a path as `weights`, the model's name, or a mapping of `build_model`'s options.
        plugins: Plugins that are not installed, as `load_plugins` takes them.

    Returns:
        The path of the written file.

    Raises:
        ReidError: The model has no embedding, or the graph's outputs differ from torch's. Nothing is written.

    Example:
        ```python
        export("runs/my_run", "for_boxmot.onnx", target="boxmot")
        export("runs/my_run", "small.onnx", model={"image_size": [128, 64]})
        ```
    """
    load_plugins(plugins)
    if target not in TARGET_STATISTICS:
        raise make_unknown_name_error("target", target, TARGET_STATISTICS)
    if channels not in ("rgb", "bgr"):
        raise make_unknown_name_error("channel order", channels, ("rgb", "bgr"))
    input_modality = Modality.TEXT if modality == "text" else parse_image_modality(modality)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    onnxruntime, path = import_optional_module("onnxruntime", "export"), require_new_file(output)
    if path.suffix != ".onnx":
        raise ReidError(f"trackers detect the format from the suffix. Use output={path.with_suffix('.onnx')}.")
    network = _load_model(weights, model)
    if network.scorer is not None or network.uses_keypoints:
        raise ReidError(f"{network.name} has no image-only embedding to export. Search it with `reidzoo index`.")
    if input_modality not in network.modalities:
        raise ReidError(f"{network.name} has no {modality} branch. Leave out modality=.")

    metadata = {"format": FORMAT, "model": network.name, "weights": ModelFingerprint.from_model(network).digest}
    network = (copy_for_inference if network is weights else fuse_modules)(network).cpu()
    is_text = input_modality == Modality.TEXT
    graph_input = TokenInput(network) if is_text else ImageInput(network, input_modality, target, channels)
    metadata |= {"target": target, "modality": modality, **graph_input.metadata}
    with claim_new_file(path), write_atomically(path) as temporary_path:
        graph = _trace_model(network, input_modality, graph_input)
        unsupported_part = make_portable(graph, onnxruntime, graph_input.make_probe(max(PROBE_BATCH_SIZES))[0].numpy())
        graph.metadata_props.add(key=METADATA_KEY, value=json.dumps(metadata))
        temporary_path.write_bytes(graph.SerializeToString())
        del graph  # frees a copy of the weights
        session = onnxruntime.InferenceSession(temporary_path, providers=["CPUExecutionProvider"])
        cosine = _compare_with_torch(session, network, graph_input)
    log.info("Wrote %s. Its minimum cosine with torch at batch sizes %s is %.6f.", path, VERIFIED_BATCH_SIZES, cosine)
    if unsupported_part:
        log.info("OpenCV 4 cannot load it, because it has %s. Use OpenCV 5 or ONNX Runtime.", unsupported_part)
    return path


def _load_model(weights: ModelSource, options: str | Mapping[str, Any] | None) -> ReidModel:
    if not options:
        return resolve_model(weights)
    if isinstance(weights, ReidModel):
        raise ReidError("model= cannot change a model that is already built. Pass its options to build_model.")
    return build_model(options, weights) if isinstance(options, str) else build_model(weights=weights, **options)


def _trace_model(model: ReidModel, modality: Modality, graph_input: ImageInput | TokenInput) -> onnx.ModelProto:
    embedder = Embedder(model, modality, graph_input.preprocess, unit_length=True)
    inputs = {graph_input.name: graph_input.make_probe(TRACED_BATCH_SIZE)[0]}
    try:
        trace_to_onnx(embedder, inputs, stream := io.BytesIO(), dynamic_batch=True)
    except RuntimeError as error:
        raise ReidError(f"{model.name} cannot be exported: {str(error)[:300]}") from None
    return onnx.load_from_string(stream.getvalue())


@torch.no_grad()
def _compare_with_torch(session: Any, model: ReidModel, graph_input: ImageInput | TokenInput) -> float:
    """Return the minimum cosine between the graph's embeddings and torch's, or raise if the two can differ."""
    inputs, batch = graph_input.make_probe(max(VERIFIED_BATCH_SIZES))
    with OperationRecorder([batch.images if batch.tokens is None else batch.tokens]) as recorder:
        embeddings = model(batch)["embedding"]
    if reads := recorder.operations & VALUE_READS:
        raise ReidError(
            f"{model.name} reads its input's values in Python, by {min(reads)}, and a graph would freeze the result, "
            "so nothing was written. Use tensor operations, such as torch.where instead of `if`."
        )
    min_cosine, outputs = 1.0, normalize(embeddings).numpy()
    for batch_size in VERIFIED_BATCH_SIZES:
        expected = outputs[-batch_size:]
        try:
            (actual,) = session.run(None, {graph_input.name: inputs[-batch_size:].numpy()})
            cosine = 1 - float(np.square(actual - expected).sum(1).max()) / 2 if actual.shape == expected.shape else 0.0
        except Exception:  # ONNX Runtime's errors share no base class
            cosine = float("nan")
        if not cosine >= MIN_COSINE:
            raise ReidError(
                f"the graph of {model.name} differs from torch at a batch of {batch_size} (cosine {cosine:.4f}), so "
                "nothing was written. Tracing turns `len(x)` and branches on values into constants: use `x.shape[0]`."
            )
        min_cosine = min(min_cosine, cosine)
    return min_cosine
