"""Check on the meta device, which has no data to read back, that a step would not synchronize a GPU."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from reidzoo import build_model
from reidzoo.core.batch import Batch
from reidzoo.inference.encoding import build_loader
from reidzoo.loading.augment import build_augmentations
from reidzoo.runtime.cuda_graph import declares_cuda_graph_support
from reidzoo.runtime.devices import Runtime
from reidzoo.training.stages import plan_stages

from .graph_simulator import list_tensors
from .helpers import DISTINCT_MODELS, build_job_parts


class HostTensorDetector(TorchDispatchMode):
    """Collects the operators that use a host tensor, and those among them that block to copy one to the device."""

    def __init__(self):
        super().__init__()
        self.host_operators, self.blocking_operators = set(), set()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords := keywords or {}))
        inputs, outputs = list_tensors(arguments), list_tensors(result)
        if any(tensor.is_cpu for tensor in (*inputs, *outputs)):
            self.host_operators.add(str(operator))
        is_upload = any(tensor.is_cpu and tensor.ndim for tensor in inputs) and any(t.is_meta for t in outputs)
        if is_upload and not keywords.get("non_blocking"):
            self.blocking_operators.add(str(operator))
        return result


@pytest.mark.parametrize("name", DISTINCT_MODELS)
def test_step_does_not_synchronize_and_a_captured_step_uses_no_host_tensor(name, tiny_run):
    config, dataset, model = build_job_parts(tiny_run(name, preset="paper", **{"train.epochs": 9}))
    runtime, is_captured = Runtime(torch.device("meta"), "fp32"), declares_cuda_graph_support(model)
    model.to("meta").train().preprocessing.get_statistics(runtime.device)
    loader = build_loader(model, dataset.train, "demo", runtime)
    loader = loader.copy_to_device(2**30) if is_captured else loader
    augmentations = build_augmentations(config.augment, model.preprocessing)
    # The margin stage fits its SVM and chooses its batches on the host.
    stages = [stage for stage in plan_stages(config, model, dataset, runtime) if stage.name != "margin"]
    host_operators = set()
    for stage in stages:
        (decoded_batch,) = loader.decode_batches(stage.sampler.epoch(np.random.default_rng(0))[:1])
        with HostTensorDetector() as upload_detector:
            inputs = loader.upload_batch(decoded_batch)
        with HostTensorDetector() as detector:
            batch = loader.assemble_batch(inputs, augmentations)
            sum(stage.objective(model(batch), batch)).backward()
        # torch's packed LSTM copies the order of its sequences to the device.
        allowed = {"aten._to_copy.default", "aten._pack_padded_sequence.default"} if name == "galm" else set()
        assert upload_detector.blocking_operators | detector.blocking_operators <= allowed
        host_operators |= detector.host_operators
    assert bool(host_operators) != is_captured, host_operators


@pytest.mark.parametrize("name", ["bot", "gltt", pytest.param("osnet_x0_25", marks=pytest.mark.cuda)])
def test_model_compiles_without_graph_breaks(name, tiny_model):
    model, batch = build_model(name, **tiny_model(name)).train(), Batch.from_images(torch.randn(4, 3, 64, 32))
    outputs = torch.compile(model.encode, fullgraph=True, backend="eager")(batch)
    assert outputs["embedding"].shape == (4, model.num_features)
