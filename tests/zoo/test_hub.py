"""Publishing a model, against a local mock of the Hugging Face Hub."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch

from reidzoo import Gallery, ReidError, build_model, calibrate, from_pretrained, push_to_hub, save_pretrained, train
from reidzoo.cli.main import main
from reidzoo.core.samples import DatasetInfo
from reidzoo.runtime.tensor_files import read_tensors, write_tensors
from reidzoo.zoo import hub as hub_module
from reidzoo.zoo.checkpoint import save_model


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Uploads land in a cache of the Hub client's own layout, which the real client then reads offline."""
    cache, private = tmp_path / "hub", {}

    class LocalHub:
        def __init__(self, token):
            pass

        def create_repo(self, repository, exist_ok, **keywords):
            private.setdefault(repository, keywords["private"])
            return SimpleNamespace(repo_id=repository)

        def model_info(self, repository):
            return SimpleNamespace(private=private[repository])

        def upload_folder(self, repo_id, folder_path, delete_patterns):
            repository_directory = cache / f"models--{repo_id.replace('/', '--')}"
            shutil.copytree(folder_path, repository_directory / "snapshots" / ("a" * 40))
            (repository_directory / "refs").mkdir()
            (repository_directory / "refs/main").write_text("a" * 40)
            return SimpleNamespace(commit_url=repo_id)

    monkeypatch.setattr(huggingface_hub, "HfApi", LocalHub)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return private


def test_model_card_has_run_metrics_only_for_unchanged_weights(tiny_run):
    metrics, model = train(tiny_run("bot")), build_model(weights="run")
    card = huggingface_hub.ModelCard.load(model.save_pretrained("shared", terms="<b>Ours</b>") / "README.md")
    assert (card.data.library_name, card.data.license) == ("reidzoo", "other")
    assert f"| {100 * metrics.rank1:.2f} | {100 * metrics.mAP:.2f} |" in card.text
    assert "synthetic" in card.text
    assert "<b>" not in card.text
    assert not any(str(Path.cwd()).encode() in file.read_bytes() for file in Path("shared").iterdir())
    images = torch.randn(2, 3, 64, 32)
    assert torch.equal(from_pretrained("shared")(images)["embedding"], model(images)["embedding"])

    model.neck.weight.data += 1
    assert "No metrics were recorded" in (save_pretrained(model, "changed") / "README.md").read_text()
    with pytest.raises(ReidError, match="not empty"):
        save_pretrained(model, "run")


def test_loading_is_strict(run):
    file = save_pretrained(run, "shared") / "model.safetensors"
    tensors, description = read_tensors(file, 1)
    write_tensors(file, dict(list(tensors.items())[1:]), 1, description)
    with pytest.raises(ReidError, match="1 missing"):
        from_pretrained("shared")


def test_hub_round_trip_keeps_the_calibration(run, hub, crops, capsys):
    calibrations = calibrate(run, "demo", 0.2, identities=8, shots=2)
    build_model(weights=run).push_to_hub("lab/model")
    assert hub == {"lab/model": True}
    assert (
        Gallery("hf:lab/model@main").calibrations == Gallery(from_pretrained("lab/model")).calibrations == calibrations
    )
    assert main(["evaluate", "weights=hf:lab/model", "dataset=demo", "dataset.identities=8", "dataset.shots=2"]) == 0
    with pytest.raises(ReidError, match="Hub's cache"):
        calibrate("hf:lab/model", "demo", identities=8, shots=2)
    assert main(["embed", "weights=hf:lab/absent", "images=crops"]) == 2
    assert "cannot get lab/absent" in capsys.readouterr().err


def test_public_repository_requires_private_false(run, hub):
    hub["lab/open"] = False
    with pytest.raises(ReidError, match="is public"):
        push_to_hub(run, "lab/open")
    assert push_to_hub(run, "lab/open", private=False) == "lab/open"


def test_model_card_keeps_the_terms_of_initial_weights(tiny_run, tiny_model):
    save_model(build_model("bot", dataset=DatasetInfo("dukemtmc", 2), **tiny_model("bot")), "duke")
    train(tiny_run("bot", weights="duke", **{"train.max_steps": 1}))
    train(resume="run", train={"max_steps": 2})
    assert "Do not use or share" in (save_pretrained("run", "shared") / "README.md").read_text()


@pytest.mark.parametrize("keywords", [{"image_size": [128, 64]}, {"revision": "v2"}])
def test_local_directory_rejects_keywords_that_it_would_ignore(keywords, run):
    assert from_pretrained(run, local_files_only=True, revision=None).name == "bot"
    with pytest.raises(ReidError, match="does not apply to the local path"):
        from_pretrained(run, **keywords)


def test_of_two_writers_to_one_directory_only_the_first_succeeds(made, monkeypatch):
    first_model, second_model = made(), made()

    def save_first_model(*arguments):
        monkeypatch.setattr(hub_module, "_find_source_directory", lambda *arguments: None)
        save_pretrained(first_model, "published")

    monkeypatch.setattr(
        hub_module, "_find_source_directory", save_first_model
    )  # after the check that the directory is empty
    with pytest.raises(ReidError, match="already exists"):
        save_pretrained(second_model, "published")
    torch.testing.assert_close(from_pretrained("published").state_dict(), first_model.state_dict())
