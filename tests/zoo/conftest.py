"""Fixtures for plugins that are not installed, and for a Hugging Face Hub on the local disk."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import timm
from safetensors.torch import save_file

from reidzoo.core import plugins
from reidzoo.core.registry import REGISTRIES

PLUGIN_SOURCE = """\
from reidzoo.core.batch import OutputShape
from reidzoo.core.model import ModelOptions, ReidModel
from reidzoo.core.registry import MODELS
from reidzoo.models.backbones import timm_backbone

__version__ = "1.2"


class PooledOptions(ModelOptions):
    network: str = "test_resnet"
    notes: str | None = None


@MODELS.register("pooled", PooledOptions)
class Pooled(ReidModel):
    def __init__(self, options, trained_on):
        super().__init__(options, trained_on)
        self.network = timm_backbone(options.network, options.pretrained)
        self.output_shapes = {"embedding": OutputShape(self.network.num_features)}

    def encode(self, batch):
        return {"embedding": self.network(batch.images)}
"""
PLUGIN_RECIPE = """\
model: {name: pooled, image_size: [32, 16], pretrained: false}
augment: {flip: {}, erase: {}}
losses: {id: {name: cross_entropy, input: embedding}}
stages: {main: {epochs: 1}}
train: {batch_size: 8, loggers: []}
"""


@pytest.fixture
def plugin(monkeypatch, tmp_path):
    """Write `my_module.py` and its recipe `pooled.yaml`. `plugin.unload()` undoes every import from `tmp_path`."""
    entries = [(registry, registry.list_summaries().keys()) for registry in REGISTRIES]
    monkeypatch.setattr(plugins, "_search_directories", {})
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module_names = set(sys.modules)

    def write_files(directory):
        Path(directory).mkdir(parents=True, exist_ok=True)
        Path(directory, "my_module.py").write_text(PLUGIN_SOURCE)
        Path(directory, "pooled.yaml").write_text(PLUGIN_RECIPE)

    def unload():
        plugins._search_directories.clear()
        for registry, names in entries:
            for name in registry._entries.keys() - names:
                del registry._entries[name]
        for name in sys.modules.keys() - module_names:
            if str(tmp_path) in repr(vars(sys.modules[name]).get("__spec__")):
                del sys.modules[name]

    write_files(".")
    yield SimpleNamespace(write_files=write_files, unload=unload)
    unload()


@pytest.fixture
def local_hub(monkeypatch, tmp_path):
    """The real client reads an empty cache. `hub.files` are copied into it on request, while `hub.set_online(True)`."""
    hub = SimpleNamespace(files={}, requests=[], commit="a" * 40)
    download_file, download_snapshot = huggingface_hub.hf_hub_download, huggingface_hub.snapshot_download
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    hub.set_online = lambda is_online: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", not is_online)

    def fill_cache(repository, revision):
        if huggingface_hub.is_offline_mode():
            return
        hub.requests.append(repository)
        if repository in hub.files:
            directory = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
            for parent in (snapshot := directory / "snapshots" / (revision or hub.commit), directory / "refs"):
                parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(hub.files[repository], snapshot)
            (directory / "refs/main").write_text(hub.commit)

    def fetch_file(repo_id, filename, revision=None, cache_dir=None):
        fill_cache(repo_id, revision)
        return download_file(repo_id, filename, revision=revision, local_files_only=True)

    def fetch_snapshot(repository, revision, allow_patterns, local_files_only=False):
        if not local_files_only:
            fill_cache(repository, revision)
        return download_snapshot(repository, revision=revision, local_files_only=True)

    def add_backbone(name):
        (file := tmp_path / "server" / name / "model.safetensors").parent.mkdir(parents=True)
        save_file(timm.create_model(name).state_dict(), file)
        hub.files[timm.get_pretrained_cfg(name).hf_hub_id] = file
        return file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fetch_file)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", fetch_file)
    monkeypatch.setattr("huggingface_hub.snapshot_download", fetch_snapshot)
    hub.add_backbone = add_backbone
    hub.set_online(True)
    return hub
