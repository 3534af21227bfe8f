"""Each importer against the import_peer project's model, with random weights.

These run when the peers' checkouts are on PYTHONPATH, or in AGW_CODE and DEEN_CODE, and skip otherwise.
"""

import collections.abc
import sys
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close

from reidzoo import ReidError, build_model
from reidzoo.config.compose import compose
from reidzoo.core.batch import Batch
from reidzoo.core.samples import DatasetInfo
from reidzoo.inference.encoding import copy_for_inference
from reidzoo.losses.objective import Objective

from ..parity.environment import import_checkout


def import_peer(module, project):
    return pytest.importorskip(module, reason=f"needs a checkout of {project} on PYTHONPATH")


def randomize_weights(model):
    """Fresh norms and biases are all ones or zeros, and copied blocks are equal, which would hide a swap."""
    for name, value in model.state_dict().items():
        if value.is_floating_point():
            noise = torch.rand_like(value) - 0.5
            value += noise * (0.2 if value.ndim == 1 or "running" in name else float(value.std()))
    return model.eval()


def assert_same_features(actual, expected):
    assert_close(actual / expected.abs().max(), expected / expected.abs().max(), atol=1e-4, rtol=0)
    assert not torch.allclose(expected[0], expected[1], rtol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "osnet_x1_0",
        "osnet_x0_75",
        "osnet_x0_5",
        "osnet_x0_25",
        "osnet_ibn_x1_0",
        "osnet_ain_x1_0",
        "resnet18",
        "resnet50",
    ],
)
def test_torchreid_features_match(name):
    torchreid = import_peer("torchreid", "KaiyangZhou/deep-person-reid")
    reference, images = (
        randomize_weights(torchreid.models.build_model(name, 7, pretrained=False)),
        torch.randn(2, 3, 256, 128),
    )
    optimizer = torchreid.optim.build_optimizer(reference)
    scheduler = torchreid.optim.build_lr_scheduler(optimizer, "multi_step", [1, 2])
    state = {
        "state_dict": reference.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
    }
    torchreid.utils.save_checkpoint(state | {"epoch": 1}, "log")
    assert_same_features(build_model(weights="log/model.pth.tar-1")(images)["embedding"], reference(images))


def test_fast_reid_features_match(monkeypatch):
    monkeypatch.setattr(collections, "Mapping", collections.abc.Mapping, raising=False)  # it predates Python 3.10
    config = import_peer("fastreid.config", "JDAI-CV/fast-reid")
    from fastreid import modeling, solver
    from fastreid.utils.checkpoint import Checkpointer

    settings = config.get_cfg()
    settings.merge_from_file(str(Path(config.__file__).parents[2] / "configs/Market1501/bagtricks_R50.yml"))
    settings.merge_from_list(["MODEL.BACKBONE.PRETRAIN", False, "MODEL.DEVICE", "cpu", "MODEL.HEADS.NUM_CLASSES", 7])
    reference, pixels = randomize_weights(modeling.build_model(settings)), torch.rand(2, 3, 256, 128)
    optimizer, _ = solver.build_optimizer(settings, reference, contiguous=False)
    schedulers = solver.build_lr_scheduler(settings, optimizer, 100)
    Checkpointer(reference, ".", optimizer=optimizer, **schedulers).save("model_final", epoch=1)

    model = build_model("bot", weights="model_final.pth")
    mean, std = model.preprocessing.get_statistics(pixels.device)
    assert_same_features(model((pixels - mean) / std)["embedding"], reference(pixels * 255))


def save_transreid_model(monkeypatch, architecture, stride, jigsaw):
    monkeypatch.setitem(sys.modules, "torch._six", SimpleNamespace(container_abcs=collections.abc))  # gone in torch 2
    make_model = import_peer("model.make_model", "damo-cv/TransReID").make_model
    from config import cfg

    settings = cfg.clone()
    settings.merge_from_list(
        ["MODEL.NAME", "transformer", "MODEL.TRANSFORMER_TYPE", f"{architecture}_patch16_224_TransReID"]
    )
    settings.merge_from_list(["MODEL.PRETRAIN_CHOICE", "none", "MODEL.JPM", jigsaw, "MODEL.SIE_CAMERA", jigsaw])
    settings.merge_from_list(
        ["MODEL.STRIDE_SIZE", [stride] * 2, "INPUT.SIZE_TRAIN", [256, 128], "TEST.NECK_FEAT", "before"]
    )
    reference = randomize_weights(make_model(settings, 7, 6, 0))
    torch.save(reference.state_dict(), "transformer_120.pth")
    return reference


@pytest.mark.parametrize(
    ("name", "architecture", "stride"),
    [("transreid", "vit_base", 12), ("transreid", "vit_base", 11), ("vit", "deit_small", 16)],
)
def test_transreid_features_match(name, architecture, stride, monkeypatch):
    reference = save_transreid_model(monkeypatch, architecture, stride, jigsaw=name == "transreid")
    batch = replace(Batch.from_images(torch.randn(2, 3, 256, 128)), camera=torch.tensor([5, 1]))
    model = build_model(name, weights="transformer_120.pth", stride=stride)
    assert_same_features(model(batch)["embedding"], reference(batch.images, cam_label=batch.camera))
    with pytest.raises(ReidError, match=r"set model\.stride"):
        build_model(name, weights="transformer_120.pth", stride=15)


def test_transreid_8_block_model_is_rejected(monkeypatch):
    save_transreid_model(monkeypatch, "vit_small", 16, jigsaw=False)
    with pytest.raises(ReidError, match="8-block"):
        build_model("vit", weights="transformer_120.pth")


@pytest.fixture
def infrared_code(monkeypatch):
    """AGW's and DEEN's code have modules of the same names, so each is imported from its own directory."""

    def load(variable):
        exit_stack.enter_context(import_checkout(variable))
        resnet = import_module("resnet")
        with_download = resnet.resnet50
        monkeypatch.setattr(resnet, "resnet50", lambda pretrained, **settings: with_download(False, **settings))
        return import_module("model"), import_module("loss")

    with ExitStack() as exit_stack:
        yield load


def import_reference_model(reference, **options):
    """Return the imported model, its recipe's objective with the reference's classifier, and a cross-modal batch."""
    scores = {"cmc": np.ones(20, np.float32), "mAP": np.float64(0.5), "epoch": 3}
    torch.save({"net": reference.state_dict(), **scores}, "best.t")
    model = build_model(weights="best.t", image_size=(96, 32), **options)
    terms = compose({"model": {"name": model.name}}).stages["main"].losses
    objective = Objective(terms, model.output_shapes, DatasetInfo(identities=5))
    objective.terms[0].loss.weight.data[0] = reference.classifier.weight
    rows = torch.arange(12)
    return model, objective, Batch(torch.randn(12, 3, 96, 32), rows, rows % 6 // 2, rows, rows // 6)


def fit_batch_norm_statistics(reference):
    for layer in reference.modules():
        layer.momentum = 1.0
    reference.train()(*torch.randn(2, 8, 3, 96, 32))
    return reference


@pytest.mark.filterwarnings("ignore:This overload")
@pytest.mark.parametrize("full", ["on", "off"])
def test_agw_features_and_losses_match(full, infrared_code):
    model_module, loss_module = infrared_code("AGW_CODE")
    reference = fit_batch_norm_statistics(randomize_weights(model_module.embed_net(5, no_local=full, gm_pool=full)))
    model, objective, batch = import_reference_model(reference)
    for stem, modality in enumerate(["visible", "infrared"], 1):
        features = reference.eval()(batch.images, batch.images, stem)[1]
        assert_close(normalize(model(batch.images, modality)["embedding"]), features, atol=1e-4, rtol=0)

    pooled, logits = reference.train()(*batch.images.chunk(2))
    expected = [cross_entropy(logits, batch.identity), loss_module.TripletLoss_WRT()(pooled, batch.identity)[0]]
    assert_close(objective(model.train()(batch), batch), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:This overload")
@pytest.mark.parametrize("dataset", ["sysu", "regdb"])
def test_deen_features_and_losses_match(dataset, infrared_code):
    model_module, loss_module = infrared_code("DEEN_CODE")
    reference = fit_batch_norm_statistics(randomize_weights(model_module.embed_net(5, dataset)))
    reference.DEE.dropout.p = 0
    model, objective, batch = import_reference_model(reference, dropout=0)
    for stem, modality in enumerate(["visible", "infrared"], 1):
        branch_features = torch.cat(reference.eval()(batch.images, batch.images, stem)).view(6, 12, -1).transpose(0, 1)
        for variant in (model, copy_for_inference(model)):
            assert_close(variant(batch.images, modality)["embedding"], branch_features.flatten(1), atol=1e-4, rtol=0)

    pooled, logits, orthogonal = reference.train()(*batch.images.chunk(2))
    original, *generated = pooled.chunk(3)
    expected = [
        cross_entropy(logits, batch.identity.repeat(3)),
        loss_module.OriTripletLoss(6)(pooled, batch.identity.repeat(3)),
        0.8
        * sum(loss_module.CPMLoss()(torch.cat([original, branch]), batch.identity.repeat(2)) for branch in generated),
        0.01 * orthogonal,
    ]
    assert_close(objective(model.train()(batch), batch), expected, atol=1e-4, rtol=1e-4)
