"""OSNet's recipes and the download of its ImageNet weights."""

import hashlib
from pathlib import Path

import pytest
from torch.testing import assert_close

from reidzoo import ReidError, build_model
from reidzoo.config.compose import compose
from reidzoo.models import osnet
from reidzoo.training.optimization import compute_lr_factor
from reidzoo.zoo.checkpoint import save_model

REVISION = "a5c5cc037c24235cda3b21085b93ad77c9616224"


@pytest.mark.parametrize(
    ("name", "learning_rate", "batch_size", "epoch_count", "milestone"),
    [
        ("osnet_x1_0", 0.0015, 64, 150, 60),
        ("osnet_x0_75", 0.0015, 64, 150, 60),
        ("osnet_x0_5", 0.003, 128, 180, 80),
        ("osnet_x0_25", 0.003, 128, 180, 80),
    ],
)
def test_paper_recipe_matches_torchreid_config(name, learning_rate, batch_size, epoch_count, milestone):
    config = compose({"model": {"name": name}})
    actual = [
        (stage.optimizer.lr * compute_lr_factor(stage.schedule, epoch / stage.epochs, stage.epochs), bool(stage.freeze))
        for stage in config.stages.values()
        for epoch in range(stage.epochs)
    ]
    assert actual == [(learning_rate * 0.1 ** (epoch // milestone), epoch < 10) for epoch in range(epoch_count)]
    assert (config.train.batch_size, config.test.metric) == (batch_size, "cosine")


def test_small_preset_is_equal_for_all_widths():
    configs = [compose({"model": {"name": name}, "preset": "small"}) for name in osnet.STAGE_CHANNELS]
    assert all((config.train, config.stages) == (configs[0].train, configs[0].stages) for config in configs)


@pytest.mark.parametrize(
    ("model", "preset", "expected"),
    [
        *(({"name": name}, "paper", True) for name in (*osnet.STAGE_CHANNELS, "osnet_lml", "resnet50_lml")),
        *(({"name": name}, "small", False) for name in (*osnet.STAGE_CHANNELS, "osnet_lml")),
        ({"name": "resnet50_lml"}, "small", True),
        ({"name": "osnet_lml", "backbone": "resnet34"}, "small", True),
        ({"name": "osnet_x1_0", "variant": "ibn"}, "paper", True),
        ({"name": "osnet_x0_5", "variant": "ibn"}, "paper", False),
        ({"name": "osnet_x1_0", "variant": "ain"}, "paper", False),
    ],
)
def test_pretrained_default(model, preset, expected):
    assert compose({"model": model, "preset": preset}).model["pretrained"] is expected


@pytest.fixture
def hub_requests(monkeypatch):
    """Mock the Hub client: it records each request and returns the file of that name in the working directory."""
    requests = []

    def download_file(repository, filename, revision):
        requests.append((repository, filename, revision))
        return str(Path(filename).resolve(strict=True))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    return requests


@pytest.mark.parametrize(
    ("name", "options", "filename"),
    [
        ("osnet_x0_25", {}, "osnet_x0_25_imagenet.pth"),
        ("osnet_lml", {"backbone": "osnet_x0_25"}, "osnet_x0_25_imagenet.pth"),
        ("osnet_x1_0", {"variant": "ibn"}, "osnet_ibn_x1_0_imagenet.pth"),
    ],
)
def test_build_model_loads_downloaded_weights(name, options, filename, hub_requests, monkeypatch):
    architecture, variant = options.get("backbone", name), options.get("variant", "plain")
    save_model(expected := build_model(architecture, variant=variant, pretrained=False), filename)
    sha256 = hashlib.sha256(Path(filename).read_bytes()).hexdigest()
    monkeypatch.setitem(osnet.IMAGENET_SHA256, (architecture, variant), sha256)
    model = build_model(name, **options)
    assert_close((model.backbone if name == "osnet_lml" else model).state_dict(), expected.state_dict())
    assert hub_requests == [("kaiyangzhou/osnet", filename, REVISION)]
    assert model.checkpoint is None


def test_checksum_mismatch_raises_error(hub_requests):
    save_model(build_model("osnet_x0_25", pretrained=False), "osnet_x0_25_imagenet.pth")
    with pytest.raises(ReidError, match=r"has SHA-256 \w{64}, expected f54941a6.*Delete"):
        build_model("osnet_x0_25")


def test_failed_download_raises_error_with_hint(hub_requests):
    with pytest.raises(ReidError, match=r"cannot get kaiyangzhou/osnet.*pretrained=FILE.*pretrained=false"):
        build_model("osnet_x0_25")
