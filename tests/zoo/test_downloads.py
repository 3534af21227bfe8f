"""`reidzoo download`, a plan's missing files, and the identity of starting weights, against a mock of the Hub."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from reidzoo import ReidError, benchmark, build_model, download_weights, train
from reidzoo.cli.main import main
from reidzoo.jobs import download
from reidzoo.jobs.resume import load_resumed_config
from reidzoo.jobs.stored_runs import read_runs
from reidzoo.models import backbones, osnet
from reidzoo.runtime.run_files import read_record
from reidzoo.zoo.checkpoint import save_model

RESNET, VIT = "timm/test_resnet.r160_in1k", "timm/test_vit.r160_in1k"
OSNET = "kaiyangzhou/osnet/osnet_x0_25_imagenet.pth"
DATASET = ["dataset=demo", "dataset.identities=8", "dataset.shots=2", "train.batch_size=16"]


@pytest.fixture
def osnet_file(local_hub, monkeypatch):
    save_model(build_model("osnet_x0_25", pretrained=False), file := Path("osnet_x0_25_imagenet.pth"))
    monkeypatch.setitem(osnet.IMAGENET_SHA256, ("osnet_x0_25", "plain"), hashlib.sha256(file.read_bytes()).hexdigest())
    local_hub.files["kaiyangzhou/osnet"] = file
    return file


def test_plan_lists_what_download_fetches(local_hub, osnet_file, plugin, run, capsys, caplog):
    expected_state = timm.models.load_state_dict(local_hub.add_backbone("test_resnet"))
    local_hub.add_backbone("test_vit")
    local_hub.files["lab/model"] = Path(run, "model.safetensors")
    rows = {
        "plugin": {"model": "pooled", "model.pretrained": True},
        "vit": {"model": "vit", "model.backbone": "test_vit"},
        "osnet": {"model": "osnet_x0_25"},
    }
    Path("sweep.yaml").write_text(json.dumps({"rows": rows, "settings": {"model.image_size": [64, 32]}}))
    arguments = ["sweep=sweep.yaml", "plugins=my_module", *DATASET]

    caplog.set_level("INFO")
    assert main(["benchmark", *arguments, "--plan"]) == 0
    assert f"{RESNET}\n  {VIT}\n  {OSNET}\n" in caplog.text
    assert local_hub.requests == []
    local_hub.set_online(False)
    assert main(["benchmark", *arguments, "--plan"]) == 2
    assert f"{RESNET}\n  {VIT}\n  {OSNET}\n" in capsys.readouterr().err
    assert main(["benchmark", "weights=hf:lab/model,hf:lab/other", *DATASET, "--plan"]) == 2
    assert capsys.readouterr().err.count("cannot get lab/") == 2

    local_hub.set_online(True)
    random_state = torch.get_rng_state()
    assert main(["download", *arguments]) == 0
    assert capsys.readouterr().out.splitlines()[:-1:2] == [RESNET, VIT, OSNET]
    assert list(download_weights(weights=["hf:lab/model"])) == ["hf:lab/model"]
    assert torch.equal(torch.get_rng_state(), random_state)

    local_hub.set_online(False)
    assert main(["benchmark", *arguments, "--plan"]) == 0
    assert torch.equal(build_model("pooled", pretrained=True).network.conv1[0].weight, expected_state["conv1.0.weight"])
    assert build_model(weights="hf:lab/model").name == "bot"


def test_download_continues_after_a_failure_and_rejects_a_mistyped_value(local_hub):
    local_hub.add_backbone("test_resnet")
    with pytest.raises(ReidError, match="cannot get the pretrained weights of test_efficientnet"):
        download_weights(model="bot", grid={"model.backbone": ["test_efficientnet", "test_resnet"]})
    assert backbones.list_cached_weights("test_resnet")
    with pytest.raises(ReidError, match=r"no run can use model\.backbone=test_resnett"):
        download_weights(model="bot", grid={"model.backbone": ["test_resnet", "test_resnett"]})


def test_fallback_is_downloaded_and_gives_the_same_model_for_a_seed(local_hub, monkeypatch):
    local_hub.files["mirror/vit"] = file = local_hub.add_backbone("test_vit")
    del local_hub.files[VIT]
    monkeypatch.setitem(backbones.FALLBACK_REPOSITORIES, "test_vit", "mirror/vit")
    options = {"backbone": "test_vit", "image_size": [64, 32]}
    assert "mirror--vit" in str(download_weights(model={"name": "gltt", **options})[VIT])
    local_hub.set_online(False)
    states = []
    for pretrained in (True, str(file)):
        torch.manual_seed(0)
        states.append(build_model("gltt", pretrained=pretrained, **options).state_dict())
    assert_close(*states, atol=0, rtol=0)


def test_only_a_model_that_reads_poses_gets_the_detector(monkeypatch, tiny_model):
    requests = []
    monkeypatch.setattr(download, "load_keypoint_detector", lambda weights, device: requests.append(weights))
    model = {"name": "galm", **tiny_model("galm")}
    download_weights(model=model | {"pose": "template"})
    download_weights(model=model, dataset={"name": "cuhk_pedes", "keypoints": "poses.npz"})
    assert requests == []
    download_weights(model=model)
    assert requests == ["coco"]


@pytest.mark.parametrize("name", ["bot", "osnet_x0_25"])
def test_same_weights_by_name_or_path_are_one_setting(name, local_hub, osnet_file, tiny_run, monkeypatch):
    monkeypatch.setattr("reidzoo.jobs.sweeps.worker.report", lambda *arguments, **keywords: None)
    file = shutil.copy(local_hub.add_backbone("test_resnet") if name == "bot" else osnet_file, "copy")
    settings = tiny_run(name, output="runs/sweep", pictures=False)
    settings |= {"train.max_steps": 1, "train.loggers": [], "train.batch_size": 8, "model.image_size": [32, 16]}
    benchmark(settings | {"model.pretrained": True})
    (checkpoint,) = Path("runs").rglob("model.safetensors")
    shutil.rmtree("hub")  # as on another machine
    local_hub.set_online(False)

    settings |= {"model.pretrained": file}
    benchmark(settings)
    assert list(Path("runs").rglob("model.safetensors")) == [checkpoint]  # none has moved to replaced/
    train(settings | {"output": checkpoint.parent, "resume": "auto"})
    assert "resumed" not in read_record(checkpoint.parent)
    assert load_resumed_config(checkpoint.parent, {"model": {"pretrained": file}}).model["pretrained"] == file

    train(settings | {"output": "runs/by_path"})
    assert_close(load_file("runs/by_path/model.safetensors"), load_file(checkpoint), atol=0, rtol=0)
    by_name, by_path = read_runs(Path("runs"))
    assert by_name.method == by_path.method
