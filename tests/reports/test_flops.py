import pytest

from reidzoo import list_models
from reidzoo.config.compose import compose
from reidzoo.reports.flops import count_gigaflops


def test_resnet50_count_equals_the_published_value():
    node = compose({"model": {"name": "bot", "image_size": [224, 224], "last_stride": 2}}).model
    assert count_gigaflops(node) == pytest.approx(2 * 4.087, abs=0.01)


@pytest.mark.parametrize("name", list_models())
def test_every_model_can_be_counted(name, tiny_model):
    assert count_gigaflops(compose({"model": {"name": name, **tiny_model(name)}}).model) > 0
