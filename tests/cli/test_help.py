import inspect
import re
import shlex

import pytest

import reidzoo
from reidzoo.cli.arguments import parse_keywords
from reidzoo.cli.commands import HANDLERS
from reidzoo.cli.help import COMMAND_HELP, OVERVIEW

FUNCTION_NAMES = {
    "embed": "embed_images",
    "index": "index_images",
    "search": "search_gallery",
    "calibrate": "calibrate",
    "export": "export",
}


def test_every_command_has_help_with_an_example():
    assert set(re.findall(r"^  (\w+)  ", OVERVIEW, re.MULTILINE)) == set(COMMAND_HELP) == set(HANDLERS)
    for command, text in COMMAND_HELP.items():
        assert f"Examples:\n  reidzoo {command}" in text


@pytest.mark.parametrize("command", FUNCTION_NAMES)
def test_help_lists_the_parameters_of_the_python_function(command):
    function, text = getattr(reidzoo, FUNCTION_NAMES[command]), COMMAND_HELP[command]
    keys = set(re.findall(r"^  (\w+)=", text, re.MULTILINE)) - {"format"}
    assert keys == set(inspect.signature(function).parameters) - {"dataset_options"}
    for example in re.findall(rf"^  reidzoo {command} (.*)", text, re.MULTILINE):
        assert keys <= parse_keywords(function, shlex.split(example), format=(str, "table")).keys()
