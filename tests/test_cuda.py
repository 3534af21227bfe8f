"""Every model, loss, augmentation and re-ranking method on a GPU, against the CPU.

REHEARSE_CUDA=1 runs both sides on the CPU.
"""

import os
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from reidzoo import KernelReranking, build_dataset, evaluate, list_models
from reidzoo.config.overrides import nest_keys
from reidzoo.core.registry import AUGMENTATIONS
from reidzoo.inference.encoding import build_loader, encode_rows
from reidzoo.jobs.preparation import build_job_config
from reidzoo.loading.augment import build_augmentations
from reidzoo.runtime.devices import Runtime
from reidzoo.training.stages import plan_stages
from reidzoo.training.step import ForwardPass
from reidzoo.zoo.build import build_configured_model

pytestmark = pytest.mark.cuda
GPU = "cpu" if os.environ.get("REHEARSE_CUDA") else "cuda"


class HostRandomMode(TorchFunctionMode):
    """Draw random numbers on the host, so that both devices get the same ones."""

    def __enter__(self):
        torch.manual_seed(1)
        return super().__enter__()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if function in (torch.rand, torch.randint) and (device := keywords.pop("device", None)):
            return function(*arguments, **keywords).to(device)
        if function in (torch.rand_like, torch.randn_like):
            return function(torch.empty(arguments[0].shape)).to(arguments[0])
        if function is torch.Tensor.bernoulli_:
            return arguments[0].copy_(function(torch.empty(arguments[0].shape), *arguments[1:]))
        if function is torch.nn.functional.dropout:
            return arguments[0]
        return function(*arguments, **keywords)


@pytest.fixture(autouse=True)
def disable_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def build_job(tiny_run):
    def build_parts(name):
        config, _ = build_job_config(nest_keys(tiny_run(name, preset="paper", **{"train.epochs": 9})))
        dataset = build_dataset(**config.dataset)
        return config, dataset, build_configured_model(config, None, dataset.info)

    return build_parts


@pytest.mark.parametrize("name", list_models())
def test_losses_and_gradients_of_each_stage(name, build_job):
    config, dataset, model = build_job(name)
    stages = plan_stages(config, model, dataset, Runtime.choose("cpu"))
    for stage in stages:
        sampler = stages[0].sampler if hasattr(stage.sampler, "on_step") else stage.sampler  # it needs features
        rows, results = sampler.epoch(np.random.default_rng(0))[0], []
        for runtime in (Runtime.choose(device, "fp32") for device in ("cpu", GPU)):
            step = ForwardPass(*deepcopy((model, stage)), runtime).to(runtime.device).train()
            with HostRandomMode():
                (batch,) = build_loader(model, dataset.train, "demo", runtime).iter_batches([rows])
                (losses := step(batch)[0]).sum().backward()
            results.append(
                (losses.cpu(), torch.cat([p.grad.flatten().cpu() for p in step.parameters() if p.grad is not None]))
            )
        (expected_losses, expected), (losses, gradients) = results
        assert_close(losses, expected_losses, atol=1e-3, rtol=1e-3)
        assert (gradients - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", list_models())
def test_retrieval_outputs(name, precision, build_job):
    _, dataset, model = build_job(name)
    for modality in np.unique(dataset.test.modality):
        expected, actual = (
            encode_rows(
                model,
                build_loader(model, dataset.test, "demo", runtime),
                runtime,
                rows=dataset.test.find_rows(modality)[:8],
            )
            for runtime in (Runtime.choose("cpu", "fp32"), Runtime.choose(GPU, precision))
        )
        for output, value in expected.items():
            assert (actual[output].cpu() - value).norm() <= (1e-3 if precision == "fp32" else 0.15) * value.norm(), (
                output
            )


@pytest.mark.parametrize("name", AUGMENTATIONS.list_summaries())
def test_augmentations(name, build_job):
    _, dataset, model = build_job("galm")
    augmentations, batches = build_augmentations({name: {}}, model.preprocessing), []
    for device in ("cpu", GPU):
        with HostRandomMode():
            batches += build_loader(model, dataset.train, "demo", Runtime.choose(device)).iter_batches(
                [np.arange(48)], augmentations
            )
    assert_close(*((batch.images, batch.extras) for batch in batches), atol=1e-3, rtol=0, check_device=False)


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
@pytest.mark.parametrize(
    ("protocol", "rerank"), [("sysu", None), *(("cross_camera", name) for name in (None, "k_reciprocal", "aqe", "ker"))]
)
def test_metrics(metric, protocol, rerank):
    centers, identity, camera = torch.randn(60, 32), torch.randint(60, (3000,)), torch.randint(1, 7, (3000,))
    features = centers[identity] + torch.randn(3000, 32)
    rerank = KernelReranking(centres=normalize(centers)) if rerank == "ker" else rerank
    columns = [split for column in (features, identity, camera) for split in column.split([400, 2600])]
    expected, actual = (
        evaluate(*columns, metric=metric, protocol=protocol, rerank=rerank, device=device) for device in ("cpu", GPU)
    )
    assert 0.1 < expected.mAP < 0.999
    assert (actual.mAP, actual.mINP, *actual.cmc) == pytest.approx(
        (expected.mAP, expected.mINP, *expected.cmc), abs=3e-3
    )
