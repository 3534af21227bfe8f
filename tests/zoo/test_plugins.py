"""Plugins that are not installed: what may load one, and the error when one is missing."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from reidzoo import Gallery, ReidError, build_model, list_components, list_models, load_plugins, train
from reidzoo.cli.commands import HANDLERS
from reidzoo.cli.main import main
from reidzoo.config.compose import compose
from reidzoo.config.recipes import CONFIGS
from reidzoo.core.plugins import list_loaded_plugins
from reidzoo.jobs.provenance import compute_code_digests
from reidzoo.runtime.tensor_files import read_tensors, write_tensors

DATASET = ["dataset=demo", "dataset.identities=8", "dataset.shots=2"]


@pytest.mark.parametrize(
    "source", ["my_module", "my_module.py", Path("lib/my_module.py"), ["lib.my_module"], "package/my_module.py"]
)
def test_plugin_and_recipe_load_here_and_from_any_directory(source, plugin, monkeypatch):
    plugin.write_files("lib")
    plugin.write_files("package")
    Path("package/__init__.py").touch()
    Path("sweep.yaml").write_text("grid: {seed: [0, 1]}")
    search_path, builtin_names = list(sys.path), list_models()
    model = build_model("pooled", plugins=source)
    assert model.preprocessing.size == (32, 16)
    assert set(list_models()) - set(builtin_names) == {"pooled"}
    assert sys.path == search_path

    worker_sources = list_loaded_plugins()
    plugin.unload()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert type(build_model("pooled", plugins=worker_sources)).__module__ == type(model).__module__


def test_plugin_in_a_clone_of_reidzoo_finds_its_recipe(plugin):
    shutil.copytree(CONFIGS / "model", "configs/model")
    Path("configs/model/variant.yaml").write_text("extends: pooled\nsummary: A variant")
    assert list_components(plugins="my_module")["variant"] == "A variant"


@pytest.mark.parametrize("command", HANDLERS)
def test_every_command_loads_plugins(command, plugin, monkeypatch):
    calls = []
    Path("second.py").touch()
    monkeypatch.setitem(HANDLERS, command, lambda arguments: calls.append((arguments, list_loaded_plugins())))
    assert main([command, "a=1", "plugins=[my_module, second.py]"]) == 0
    assert calls == [(["a=1"], [str(Path.cwd() / name) for name in ("my_module", "second")])]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent", "there is no module absent"),
        ("absent.py", "there is no file"),
        ("needs_library", "imports absent_library"),
        ("json.py", "the module name json is taken"),
        ("my.method.py", "a dot in its name"),
        (True, "must be a module name"),
    ],
)
def test_invalid_plugin_raises_error_with_hint(source, message, plugin):
    for name in ("needs_library.py", "json.py", "my.method.py"):
        Path(name).write_text("import absent_library")
    with pytest.raises(ReidError, match=message):
        load_plugins(source)
    assert list_loaded_plugins() == []


def test_code_digest_covers_neighboring_modules_that_a_plugin_imports(plugin):
    Path("constants.py").write_text("SCALE = 1")
    Path("my_module.py").write_text(f"from constants import SCALE\n{Path('my_module.py').read_text()}")
    load_plugins("my_module")
    digests = [compute_code_digests(config := compose({"model": {"name": "pooled"}}), True)["my_module"]]
    for name in ("unrelated.py", "constants.py"):
        Path(name).write_text("SCALE = 2")
        digests.append(compute_code_digests(config, True)["my_module"])
    assert digests[0] == digests[1] != digests[2]


def test_files_name_a_missing_plugin_and_never_load_it(plugin, crops, capsys):
    assert main(["train", "plugins=my_module", "model=pooled", *DATASET, "train.max_steps=1", "output=run"]) == 0
    gallery = Gallery("run", compile=False)
    gallery.add(crops[:2])
    gallery.save("gallery")
    plugin.unload()
    Path("recipe.yaml").write_text("extends: bot\nplugins: my_module")
    Path("preset.yaml").write_text("extends: bot\npresets: {small: {plugins: [my_module.py]}}")
    for key, content in {"settings": "my_module", "grid": ["my_module"]}.items():
        Path(f"{key}.yaml").write_text(json.dumps({key: {"plugins": content}}))
    Path("rows.yaml").write_text("rows: {first: {}, second: {plugins: my_module}}")
    shutil.copytree("run", "edited")
    with Path("edited/config.yaml").open("a") as file:
        file.write("plugins: my_module\n")
    tensors, description = read_tensors(Path("run/model.safetensors"), 1)
    write_tensors(Path("edited.safetensors"), tensors, 1, description | {"plugins": ["my_module"]})

    missing = "needs the model 'pooled' from the plugin my_module 1.2"
    rejected = "cannot set `plugins`"
    for arguments, message in [
        (["evaluate", "weights=run", *DATASET], f"run {missing}"),
        (["embed", "weights=run/model.safetensors", "images=crops"], f"model.safetensors {missing}"),
        (["search", "gallery=gallery", f"image={crops[0]}"], f"gallery {missing}"),
        (["train", "resume=run"], f"run {missing}"),
        (["train", "resume=edited"], f"edited {missing}"),
        (["evaluate", "weights=edited.safetensors", *DATASET], "unknown model 'pooled'"),
        (["train", "model=recipe.yaml", *DATASET], rejected),
        (["train", "model=preset.yaml", "preset=small", *DATASET], rejected),
        (["benchmark", "model=recipe.yaml", *DATASET], rejected),
        (["download", "sweep=settings.yaml", "model=bot"], rejected),
        (["benchmark", "sweep=settings.yaml", "model=bot", *DATASET], rejected),
        (["benchmark", "sweep=grid.yaml", "model=bot", *DATASET], rejected),
        (["benchmark", "sweep=rows.yaml", "model=osnet_x0_25", *DATASET], rejected),
    ]:
        capsys.readouterr()
        assert main(arguments) == 2, arguments
        assert message in capsys.readouterr().err, arguments
        assert "my_module" not in sys.modules, arguments
    assert train(resume="run", plugins=["my_module"], train={"max_steps": 2}).mAP > 0
