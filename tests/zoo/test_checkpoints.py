"""Saving, importing and loading checkpoints."""

import hashlib
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from reidzoo import Extractor, ReidError, build_model, evaluate_model, list_models, save_pretrained
from reidzoo.core.digests import compute_file_digests
from reidzoo.core.samples import DatasetInfo, SampleTable
from reidzoo.inference.encoding import build_loader, encode_rows
from reidzoo.runtime import tensor_files
from reidzoo.runtime.devices import Runtime
from reidzoo.runtime.state_files import read_state_dict
from reidzoo.zoo.checkpoint import extract_weights, open_weights, save_model, save_weights

OSNET = "data/osnet_x0_25_market1501.pth"


def test_real_osnet_matches_torchreid_features(shared, device):
    golden, runtime = np.load(shared / "golden/osnet_vehicles.npz"), Runtime.choose(device, "fp32")
    model = build_model("osnet_x0_25", weights=shared / OSNET)
    table = SampleTable.from_images((shared / "data/vehicles" / path, 0, None) for path in golden["paths"])
    features = encode_rows(model, build_loader(model, table, "", runtime), runtime)["embedding"].cpu()
    assert cosine_similarity(features, torch.from_numpy(golden["features"]).float()).min() > 0.9999


def test_real_osnet_matches_torchreid_metrics(shared):
    dataset = {"name": "table", "root": shared / "data/vehicles/vehicles.csv"}
    metrics = evaluate_model(weights=shared / OSNET, dataset=dataset, precision="fp32", device="cpu")
    scores = metrics.rank1, metrics.rank5, metrics.rank10, metrics.mAP
    assert scores == pytest.approx((0.5802, 0.7654, 0.8519, 0.6663), abs=5e-4)


def test_pretrained_option_loads_a_checkpoint_file(shared):
    expected, model = build_model(weights=shared / OSNET), build_model("osnet_x0_25", pretrained=shared / OSNET)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"state_dict": state, "epoch": 3, "rank1": np.float32(0.9)},
        lambda state: {"model": {f"module.{name}": value for name, value in state.items()}, "metric": np.float64(1)},
        lambda state: {name: value for name, value in state.items() if "num_batches_tracked" not in name},
    ],
)
def test_a_training_checkpoint_is_unwrapped(shared, wrap):
    state = read_state_dict(shared / OSNET)
    torch.save(wrap(state), "wrapped.pth.tar")
    assert torch.equal(build_model(weights="wrapped.pth.tar").head[0].weight, state["fc.0.weight"])


def test_imported_checkpoint_loads_strictly(shared):
    state = read_state_dict(shared / OSNET)
    state["extra.weight"] = state.pop("conv5.conv.weight")
    torch.save(state, "odd.pth")
    with pytest.raises(ReidError, match=r"1 missing .*1 unexpected \(extra\.weight\)"):
        build_model(weights="odd.pth")
    with pytest.raises(ReidError, match="holds osnet_x0_25, not osnet_x1_0"):
        build_model("osnet_x1_0", weights=shared / OSNET)


class CreatesDirectory:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickled_code_is_not_run():
    torch.save({"state_dict": CreatesDirectory()}, "code.pth")
    with pytest.raises(ReidError, match="will not run"):
        build_model("bot", weights="code.pth")
    assert not Path("ran").exists()


def test_a_recipe_can_name_its_weights():
    model = build_model("osnet_x0_25", pretrained=False)
    save_model(model, "start")
    Path("mine.yaml").write_text("extends: osnet_x0_25\nweights: start\n")
    torch.testing.assert_close(build_model("mine.yaml").state_dict(), model.state_dict())


def test_invalid_checkpoint_raises_error_with_cause(tiny_model):
    save_model(build_model("gltt", **tiny_model("gltt")), "gltt.safetensors")
    Path("cut").write_bytes(Path("gltt.safetensors").read_bytes()[:-100])
    Path("page").write_text("<html>Quota exceeded</html>")
    torch.save({"encoder.weight": torch.zeros(1)}, "unknown")
    tensor_files.write_tensors(Path("newer"), {}, 99, {})
    messages = {
        "cut": "damaged",
        "page": "not a checkpoint",
        "unknown": r"encoder\.weight",
        "newer": "Upgrade",
        "no": "no checkpoint",
    }
    for weights, message in messages.items():
        with pytest.raises(ReidError, match=message):
            build_model(weights=weights)
    with pytest.raises(ReidError, match=r"does not fit gltt.*of another shape"):
        build_model(weights="gltt.safetensors", tokens=2)


def test_checkpoint_has_default_file_permissions():
    Path("other").touch()
    tensor_files.write_tensors(Path("file"), {"a": torch.ones(2)}, 1, {})
    assert Path("file").stat().st_mode == Path("other").stat().st_mode


def test_a_failed_write_leaves_the_earlier_file(monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    tensor_files.write_tensors(Path("file"), {"a": torch.ones(2)}, 1, {})
    monkeypatch.setattr(tensor_files, "save_file", fill_the_disk)
    with pytest.raises(ReidError, match="No space left"):
        tensor_files.write_tensors(Path("file"), {"a": torch.zeros(2)}, 1, {})
    assert tensor_files.read_tensors(Path("file"), 1)[0]["a"].tolist() == [1, 1]
    assert [path.name for path in Path().iterdir()] == ["file"]


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("bot", "95490282b69f"),
        ("osnet_x0_25", "f76d051ea8d3"),
        ("vit", "d10122437233"),
        ("transreid", "a9461a82a7f0"),
        ("gltt", "d4fd422cc84f"),
    ],
)
def test_format_1_keeps_its_tensor_names(name, digest, tiny_model):
    """Users' checkpoints hold these names and shapes. Changing one needs a migration, not a new digest."""
    model = build_model(name, dataset=DatasetInfo("site", 2, ("a", "b")), **tiny_model(name))
    layout = sorted((key, tuple(value.shape)) for key, value in model.state_dict().items())
    assert hashlib.sha256(repr(layout).encode()).hexdigest()[:12] == digest


@pytest.mark.parametrize("name", list_models())
def test_loading_restores_every_parameter_and_buffer(name, tiny_model):
    save_model(saved := build_model(name, **tiny_model(name)), "model.safetensors")
    loaded = build_model(weights="model.safetensors")
    for actual, expected in (
        (loaded.named_parameters(), saved.named_parameters()),
        (loaded.named_buffers(), saved.named_buffers()),
    ):
        torch.testing.assert_close(dict(actual), dict(expected), atol=0, rtol=0)


def test_recipe_supplies_the_options_that_a_checkpoint_lacks(tiny_model):
    model = build_model("gltt", **tiny_model("gltt"), interpolation="lanczos")
    assert model.options.token_noise != type(model.options)().token_noise
    weights = extract_weights(model)
    del weights.model["token_noise"]
    save_weights(weights, Path("checkpoint"))
    for loaded in (build_model(weights="checkpoint"), Extractor("checkpoint", compile=False).model):
        assert (loaded.options.token_noise, loaded.options.interpolation) == (model.options.token_noise, "lanczos")


def test_training_hashes_come_from_the_split_file_of_a_release_0_5_0_run(run, crops):
    Path(run, "split.csv").write_text(f"path,identity,split\n{crops[0]},a,train\n{crops[1]},b,query\n")
    for source in (run, str(save_pretrained(run, "published"))):
        (hashes,) = open_weights(source).training_hashes
        assert hashes.match_digests(compute_file_digests(crops[:2])).tolist() == [True, False]
    assert not open_weights(str(save_pretrained(run, "without", include_training_hashes=False))).training_hashes
