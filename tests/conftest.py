import os
import signal
from pathlib import Path

import pytest
import torch
from PIL import Image

from reidzoo import build_dataset, build_model
from reidzoo.inference.graph import make_probe_images
from reidzoo.zoo.checkpoint import save_model

SHARED = Path(__file__).parents[2] / "shared"
TINY_TEXT = {
    "gna_rnn": {"border": 4, "word_width": 8, "hidden": 8, "units": 6, "min_count": 1},
    "dual_path": {"word_width": 8, "text_width": 8, "width": 16, "max_words": 24},
    "galm": {"word_width": 8, "hidden": 8, "width": 16, "channels": 8, "pose_channels": 2},
}


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    os.environ["REIDZOO_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def use_one_thread():
    """The test processes share the cores, and tiny tensors gain nothing from more threads."""
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def enable_sigint():
    """A shell's background jobs start with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def isolate_directory_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("REIDZOO_DATA", raising=False)
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not (torch.cuda.is_available() or os.environ.get("REHEARSE_CUDA")):
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real images and checkpoint in ../shared")
    return SHARED


@pytest.fixture
def tiny_model():
    """The `model.*` options that make any model small enough for a test."""

    def get_options(name):
        transformer = name in ("vit", "transreid", "gltt", "dcformer")
        backbone = "test_vit" if transformer else "osnet_x0_25" if name == "osnet_lml" else "test_resnet"
        backbone = {} if name.startswith("osnet_x") else {"backbone": backbone}
        return {"pretrained": False, "image_size": [64, 32], **backbone, **TINY_TEXT.get(name, {})}

    return get_options


@pytest.fixture
def tiny_run(tiny_model):
    """The settings of a run that takes about a second."""

    def get_settings(name="gltt", **changes):
        return {
            "model": {"name": name, **tiny_model(name)},
            "dataset": {"name": "demo", "identities": 8, "shots": 2},
            "preset": "small",
            "device": "cpu",
            "precision": "fp32",
            "output": "run",
            "train.batch_size": 16,
            "train.epochs": 2,
            **changes,
        }

    return get_settings


@pytest.fixture
def crops():
    """Twelve files of different sizes."""
    Path("crops/day 2").mkdir(parents=True)
    paths = [str(Path(f"crops/{'day 2/' * (n > 7)}{n:02}.png").absolute()) for n in range(12)]
    for number, (path, pixels) in enumerate(zip(paths, make_probe_images(12, (90, 50)).numpy(), strict=True)):
        Image.fromarray(pixels[: 50 + 3 * number, : 25 + 2 * number]).save(path)
    return paths


@pytest.fixture
def made(tiny_model):
    """A tiny model in which every branch has an effect, and different images get different features."""

    def build(name="bot", **options):
        task = "text" if name in ("gna_rnn", "dual_path", "galm") else "person"
        info = build_dataset("demo", identities=8, shots=2, task=task).info
        network = build_model(name, dataset=info, **tiny_model(name) | options)
        for layer in network.modules():
            if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
                layer.weight.data.uniform_(0.5, 1)
                layer.momentum = 1
        if name != "galm":
            with torch.no_grad():
                network.train()(
                    network.preprocessing.normalize(make_probe_images(16, (64, 32)).permute(0, 3, 1, 2) / 255)
                )
        return network.eval()

    return build


@pytest.fixture
def run(made):
    Path("run").mkdir()
    save_model(made(), "run/model.safetensors")
    return "run"


@pytest.fixture
def two_threads(monkeypatch):
    """Extractors take other paths on one thread."""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)
