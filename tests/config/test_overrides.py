"""Parsing arguments, expanding dotted keys and merging."""

import random
import subprocess
import sys
from copy import deepcopy

import pytest

from reidzoo import ReidError
from reidzoo.config.merging import merge_settings
from reidzoo.config.overrides import flatten_keys, nest_keys, parse_arguments

SPECIAL_VALUES = ["???", "${a}", "${oc.env:HOME}", "${", r"C:\new\${x}", None, False, [1, {"a": 2}], (), 0.5]


def merge_recursively(base, layer):
    if not (isinstance(base, dict) and isinstance(layer, dict)):
        return layer
    if "name" in base and "name" in layer and base["name"] != layer["name"]:
        return layer
    return base | {key: merge_recursively(base.get(key), value) for key, value in layer.items()}


def generate_tree(generator, depth=3):
    tree = {"name": generator.choice("xy")} if generator.random() < 0.4 else {}
    for key in generator.sample("abc", generator.randint(1, 3)):
        is_leaf = not depth or generator.random() < 0.4
        tree[key] = generator.choice(SPECIAL_VALUES) if is_leaf else generate_tree(generator, depth - 1)
    return tree


def test_merge_equals_the_recursive_definition_and_interprets_no_value():
    generator = random.Random(0)
    for _ in range(60):
        trees = generate_tree(generator), generate_tree(generator)
        copies = deepcopy(trees)
        assert repr(merge_settings(*trees)) == repr(merge_recursively(*copies))  # repr also compares the order
        assert trees == copies


def test_nest_keys_inverts_flatten_keys():
    tree = {"a": {"b": {"c": "???", "d": "${a.e}"}, "e": [1], "f": {}}, "g": "${"}
    assert nest_keys(dict(flatten_keys(tree))) == tree


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("seed=010", 10),
        ("a=000", 0),
        ("output=010", "010"),
        ("a='007'", "007"),
        ("a=1e-3", 0.001),
        ("a=[256,128]", [256, 128]),
        (r"dataset.camera=_c(\d{1,2})", r"_c(\d{1,2})"),
        (r"model.pretrained=C:\new\weights.pth", r"C:\new\weights.pth"),
        ("a=${oc.env:HOME}", "${oc.env:HOME}"),
        ("+a=true", True),
        ("~a", None),
    ],
)
def test_argument_value_is_parsed(argument, expected):
    assert list(parse_arguments([argument]).values()) == [expected]


@pytest.mark.parametrize(
    "arguments",
    [
        ["model=bot", "model.name=vit"],
        ["losses.ctr.weight=2", "losses.ctr=false"],
        ["losses.ctr=false", "losses.ctr.weight=2"],
        ["train={epochs: 1}", "train.epochs=2"],
    ],
)
def test_two_spellings_of_one_key_must_agree(arguments):
    with pytest.raises(ReidError, match="given twice"):
        parse_arguments(arguments)


@pytest.mark.parametrize("argument", ["model.image_size[0]=64", "train..epochs=2", "train.=2"])
def test_malformed_key_raises_error(argument):
    with pytest.raises(ReidError, match="not a valid key"):
        parse_arguments([argument])


def test_search_arguments_are_parsed_without_importing_omegaconf():
    program = (
        "import sys; from reidzoo.config.overrides import nest_keys, parse_arguments;"
        "nest_keys(parse_arguments(['gallery=g', 'image=a.jpg', 'top=10'])); sys.exit('omegaconf' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
