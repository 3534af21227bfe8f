from pathlib import Path

import pytest

from reidzoo import ReidError, list_models
from reidzoo.config.compose import apply_settings, compose
from reidzoo.config.overrides import nest_keys, parse_arguments, parse_yaml
from reidzoo.core.registry import DATASETS
from reidzoo.datasets.layout import DatasetOptions


def compose_line(line):
    return compose(nest_keys(parse_arguments(line.split())))


def test_command_line_overrides_preset_which_overrides_recipe():
    config = compose_line("model=gltt preset=small model.image_size=[96,48] +optimizer.lr=1e-5")
    assert (config.model["image_size"], config.model["stride"], config.model["tokens"]) == ([96, 48], 16, 3)
    assert config.model["backbone"].startswith("vit_small")
    assert (config.stages["main"].optimizer.name, config.stages["main"].optimizer.lr) == ("adamw", 1e-5)


def test_changing_a_node_name_resets_its_options():
    assert compose_line("model=bot sampler.name=random").stages["main"].sampler == {"name": "random"}


@pytest.mark.parametrize(
    "override", ["losses.ctr=false", "losses.ctr=null", "~losses.ctr", "stages.main.losses.ctr=off"]
)
def test_false_removes_a_loss_term(override):
    assert list(compose_line(f"model=gltt {override}").stages["main"].losses) == ["id", "triplet"]


def test_top_level_setting_applies_to_every_stage_unless_overridden():
    config = compose_line(
        "model=osnet_x0_5 optimizer.lr=0.1 stages.main.optimizer.lr=0.2 schedule=step schedule.milestones=[5]"
    )
    assert [(stage.optimizer.lr, stage.schedule.name) for stage in config.stages.values()] == [
        (0.1, "step"),
        (0.2, "step"),
    ]


def test_names_and_paths_are_not_parsed_or_interpolated(monkeypatch):
    monkeypatch.setenv("SECRET", "hidden")
    config = compose_line("model=bot output=010 dataset=table dataset.root=no model.backbone=${oc.env:SECRET}")
    assert (config.output, config.dataset["root"], config.model["backbone"]) == ("010", "no", "${oc.env:SECRET}")


@pytest.mark.parametrize("name", list_models())
def test_saved_config_round_trips(name):
    config = compose_line(f"model={name} preset=small dataset=demo output=1e3")
    assert apply_settings(parse_yaml(config.to_yaml(), ""), {}) == config


def compose_recipe(text, line=""):
    Path("mine.yaml").write_text(text)
    return compose_line(f"model=mine.yaml {line}")


def test_recipe_overrides_its_parent_like_the_command_line():
    config = compose_recipe("extends: osnet_x1_0\nschedule: constant\nlosses:\npresets:\n  small:\n")
    assert config.stages["main"].schedule.name == "constant"


def test_new_stage_inherits_defaults_and_term_option_applies_only_where_the_term_exists():
    text = "extends: bot\nstages: {late: {epochs: 5, losses: {extra: {name: ctr}}}}"
    main, late = compose_recipe(text, "losses.extra.weight=3 optimizer.lr=0.5").stages.values()
    assert (list(main.losses), list(late.losses)) == (["id", "triplet", "center"], ["id", "triplet", "center", "extra"])
    assert (late.losses["extra"]["weight"], late.optimizer.lr) == (3, 0.5)


def test_saved_config_is_a_valid_recipe():
    config = compose_line("model=gltt preset=small dataset=demo")
    assert compose_recipe(config.to_yaml()) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: bot\nlosses: {centr: false}", "Did you mean 'losses.center'"),
        ("extends: bot\naugment: {erasing: false}", "Did you mean 'erase'"),
        ("extends: bot\naugment: false", "one by one"),
        ("extends: mine.yaml", "extends itself"),
        ("- bot", "key: value"),
    ],
)
def test_invalid_recipe_raises_error_with_hint(text, message):
    with pytest.raises(ReidError, match=message):
        compose_recipe(text)


def test_recipe_file_extends_a_builtin_recipe():
    Path("mine.yaml").write_bytes("\ufeffextends: gltt\r\nmodel: {tokens: 5}\r\n".encode())
    assert compose_line("model=mine.yaml") == compose_line("model=gltt model.tokens=5")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model=glt", "Did you mean 'gltt'"),
        ("model=GLTT", "Did you mean 'gltt'"),
        ("model=gltt dataset=market", "Did you mean 'market1501'"),
        ("model=gltt preset=smal", "Did you mean 'small'"),
        ("model=gltt datset=demo", "Did you mean 'dataset'"),
        ("model=gltt model.token=2", "Did you mean 'tokens'"),
        ("model=gltt train.epoch=2", "train: unknown key 'epoch'. Did you mean 'epochs'"),
        ("model=gltt epochs=2", "Did you mean 'train.epochs'"),
        ("model=gltt model.ctr=false", "Did you mean 'losses.ctr'"),
        ("model=gltt losses.crt=false", "Did you mean 'losses.ctr'"),
        ("model=gltt stages.main.losses.crt=false", "Did you mean 'losses.ctr'"),
        ("model=gltt batch_size=8", "Did you mean 'train.batch_size' or 'test.batch_size'"),
        ("model=gltt schedule=step", "go together"),
        ("model=bot optimizer.nesterov=true", "needs name=sgd"),
        ("model=gltt losses.triplet.margn=1", "Did you mean 'margin'"),
        ("model=gltt augment.erasing=false", "Did you mean 'erase'"),
        ("model=gltt stages.mian.optimizer.lr=1", "Did you mean 'stages.main'"),
        ("model=gltt dataset=demo dataset.rot=x", "Did you mean 'root'"),
        ("model=gltt train.epochs=0", "train.epochs: should be greater than 0"),
        ("model=gltt model.fuse=sum", "model.fuse: should be 'mul', 'avg' or 'max'"),
        ("model=gltt model.image_size=[256", "not valid YAML"),
        ("model=gltt train.epochs", "not key=value"),
        ("dataset=demo", "no model is selected"),
    ],
)
def test_invalid_override_raises_error_with_hint(line, message):
    with pytest.raises(ReidError, match=message):
        compose_line(line)


def test_option_applies_only_to_stages_that_accept_it(caplog):
    settings = {"sampler": {"instances": 2}, "schedule": {"milestones": [40]}, "optimizer": {"lr": 1e-4}}
    main, margin = compose({"model": {"name": "resnet50_lml"}, **settings}).stages.values()
    assert (main.sampler["instances"], main.schedule.milestones) == (2, (40,))
    assert (margin.sampler, margin.schedule.milestones) == ({"name": "ids", "invader_fraction": 0.5}, ())
    assert "replaces each stage's own rate" in caplog.text


def test_preset_may_configure_a_removed_term():
    Path("mine.yaml").write_text("extends: bot\nlosses: {triplet: false}")
    assert list(compose({"model": {"name": "mine.yaml"}, "preset": "small"}).stages["main"].losses) == ["id"]


def test_saved_config_keeps_the_task_of_its_model():
    Path("config.yaml").write_text(compose({"model": {"name": "gle"}, "dataset": {"name": "sysu"}}).to_yaml())
    assert compose({"model": {"name": "config.yaml"}, "dataset": {"name": "demo"}}).dataset["task"] == "infrared"


def test_task_option_of_a_plugin_dataset_is_not_overridden():
    class DomainOptions(DatasetOptions):
        domain: str
        task: str = "night"

    DATASETS.register("plugin_domain", DomainOptions)(lambda options: None)
    assert compose_line("model=gle dataset=plugin_domain dataset.domain=a").dataset["task"] == "night"


def test_preset_dataset_layer_applies_to_that_dataset_only():
    def get_epoch_count(dataset, **settings):
        return compose({"model": {"name": "gltt"}, "dataset": {"name": dataset}, **settings}).stages["main"].epochs

    assert get_epoch_count("demo", preset="small") == 4
    assert get_epoch_count("market1501", preset="small") == 14
    assert get_epoch_count("demo") == 180


def test_recipe_file_overrides_inherited_dataset_and_preset_layers():
    Path("base.yaml").write_text(
        "extends: vit\ntrain: {batch_size: 32}\npresets: {small: {seed: 5, model: {stride: 8}}}"
    )
    Path("mine.yaml").write_text("extends: base.yaml\nmodel: {image_size: [96, 48], stride: 12}")
    config = compose_line("model=mine.yaml preset=small dataset=vehicleid")
    assert (config.model["image_size"], config.model["stride"], config.train.batch_size) == ([96, 48], 12, 32)
    assert (config.seed, config.model["backbone"]) == (5, "vit_small_patch16_224.dino")


def test_recipe_file_cannot_configure_a_term_that_the_preset_removes():
    Path("mine.yaml").write_text("extends: bot\nlosses: {center: false}")
    assert "center" not in compose_line("model=mine.yaml preset=small").stages["main"].losses
    Path("mine.yaml").write_text("extends: bot\nlosses: {center: {weight: 0.1}}")
    assert compose_line("model=mine.yaml").stages["main"].losses["center"]["weight"] == 0.1
    with pytest.raises(ReidError, match=r"losses\.center"):
        compose_line("model=mine.yaml preset=small")


def test_recipe_file_that_contradicts_the_checkpoint_is_rejected():
    stored = {"name": "bot", "image_size": [128, 64]}
    Path("mine.yaml").write_text("extends: bot\nmodel: {image_size: [384, 128]}")
    settings = {"weights": "run", "model": {"name": "mine.yaml"}}
    with pytest.raises(ReidError, match=r"sets model.image_size=\[384,128\].* has model.image_size=\[128,64\]"):
        compose(settings, stored)
    explicit = settings | {"model": {"name": "mine.yaml", "image_size": [64, 32]}}
    assert compose(explicit, stored).model["image_size"] == [64, 32]
    Path("mine.yaml").write_text("extends: bot\nweights: run\nmodel: {image_size: [384, 128]}")
    assert compose(settings, stored).model["image_size"] == [384, 128]


@pytest.mark.parametrize(("is_trained", "expected"), [(True, ([256, 128], 12)), (False, ([128, 64], 16))])
def test_preset_keeps_the_geometry_of_a_trained_checkpoint(is_trained, expected):
    model = compose({"weights": "file", "preset": "small"}, {"name": "gltt"}, is_trained).model
    assert (model["image_size"], model["stride"]) == expected


def test_recipe_file_with_a_dotted_and_a_nested_key_is_rejected():
    Path("mine.yaml").write_text("extends: bot\ntrain: {epochs: 3}\ntrain.epochs: 4")
    with pytest.raises(ReidError, match=r"train\.epochs is given twice"):
        compose_line("model=mine.yaml")


def test_mistyped_stage_is_not_appended():
    with pytest.raises(ReidError, match=r"unknown stage 'mian'\. Did you mean 'main'"):
        compose_line("model=bot stages.mian.epochs=3")
    assert list(compose_line("model=bot stages.tune.epochs=3 stages.tune.optimizer.lr=1e-5").stages) == ["main", "tune"]
