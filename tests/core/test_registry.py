import pytest

from reidzoo import ReidError, list_models
from reidzoo.core.registry import MODELS, Registry


def test_duplicate_name_raises_error():
    assert "gltt" in MODELS.list_summaries()
    with pytest.raises(ReidError, match=r"reidzoo\.models\.gltt already has a model named 'gltt'"):
        MODELS.register("gltt")(object)


def test_redefining_a_component_replaces_it():
    registry = Registry("loss", "reidzoo.losses")
    for value in (1, 2):

        @registry.register("constant")
        def build_constant(options, value=value):
            return value

    assert registry.build({"name": "constant"}) == 2


def test_every_model_has_a_recipe():
    assert list_models() == list(MODELS.list_summaries())
    assert list_models("osnet_x0*") == ["osnet_x0_25", "osnet_x0_5", "osnet_x0_75"]
