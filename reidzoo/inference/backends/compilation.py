"""Trace a torch model, compile it with OpenVINO, and verify the result against torch."""

import io
import logging
import math
from collections.abc import Sequence

import numpy as np
import torch

from reidzoo.core.batch import Batch, convert_pixels_to_float
from reidzoo.core.model import ReidModel
from reidzoo.core.samples import UNKNOWN, Modality
from reidzoo.inference.backends.compiled_network import CompiledNetwork
from reidzoo.inference.graph import Embedder, make_probe_images, trace_to_onnx
from reidzoo.inference.traceability import run_traceable_model
from reidzoo.runtime.allocator import reuse_memory
from reidzoo.runtime.devices import Runtime

log = logging.getLogger(__name__)

Probe = tuple[Sequence[np.ndarray], Batch]  # the same images as uint8 pixels and as the torch model's input
MIN_SIMILARITY = {"fp32": 0.9999, "bf16": 0.995, "fp16": 0.995}  # to torch's float32 embeddings, by precision


def can_compile(model: ReidModel, runtime: Runtime) -> bool:
    """Return whether `model` maps an image to a single embedding, on a CPU."""
    return runtime.device.type == "cpu" and model.retrieval_outputs == ("embedding",) and not model.uses_keypoints


def is_faster_compiled(model: ReidModel) -> bool:
    """Return False for a large model on small images, where torch is as fast: it reads each weight once per batch."""
    return math.prod(model.preprocessing.size) >= 256 * 128 or sum(map(torch.numel, model.parameters())) < 5_000_000


@reuse_memory()
@torch.no_grad()
def compile_model(
    model: ReidModel, modality: Modality, precision: str, probe: Probe | None = None
) -> CompiledNetwork | None:
    """Compile one image branch of a model.

    Args:
        model: A fused model on the CPU.
        modality: The branch to compile.
        precision: `"fp32"`, `"bf16"` or `"fp16"`.
        probe: The images on which the result is compared with torch. The default is synthetic.

    Returns:
        The network, or None after a warning if its outputs could differ from the model's.
    """

    def preprocess(pixels: torch.Tensor) -> torch.Tensor:
        return model.preprocessing.normalize(convert_pixels_to_float(pixels))

    example, synthetic = make_probe_images(3, model.preprocessing.size).tensor_split([1])
    pixels, batch = probe or (synthetic.numpy(), Batch.from_images(preprocess(synthetic), modality))
    try:
        cameras, expected = batch.camera.tolist(), run_traceable_model(model, batch)
        embedder = Embedder(model, modality, preprocess, unit_length=False)
        inputs = {"pixels": example, "camera": torch.tensor([UNKNOWN])}
        trace_to_onnx(embedder, inputs, graph := io.BytesIO(), dynamic_batch=False)
        network = CompiledNetwork.from_onnx(graph.getvalue(), precision)
        actual = torch.from_numpy(np.stack(list(map(network, pixels, cameras))))
        # This is the cosine if the norms are equal. It also penalizes unequal norms, which a Euclidean metric sees.
        similarity = 1 - (actual - expected).square().sum(1) / (2 * expected.square().sum(1)).clamp(min=1e-30)
        if not similarity.min() > MIN_SIMILARITY[precision]:
            raise RuntimeError(f"its similarity to torch is {similarity.min():.4f}, below {MIN_SIMILARITY[precision]}")
    except Exception as error:  # tracing a plugin can raise anything; torch raises a real defect again
        log.warning("%s cannot be compiled, so it runs more slowly in torch: %s", model.name, str(error)[:200])
        return None
    return network
