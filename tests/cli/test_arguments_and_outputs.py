from pathlib import Path

import pytest

from reidzoo import ReidError
from reidzoo.cli.main import main
from reidzoo.runtime.files import claim_new_file


@pytest.mark.parametrize(
    "arguments", ["train model=bot seed=1 +seed=2", "train model=bot seed=1 ~seed", "benchmark seed=0,1 seed=2,3"]
)
def test_repeated_key_is_rejected(arguments, capsys):
    assert main(arguments.split()) == 2
    assert "seed is given twice" in capsys.readouterr().err


def test_repeated_key_with_equal_value_is_accepted(capsys):
    assert main(["train", "model=bot", "seed=7", "seed=7", "--cfg", "job"]) == 0
    assert "seed: 7" in capsys.readouterr().out


def test_invalid_value_in_a_sweep_is_rejected(capsys):
    assert main(["benchmark", "model=gltt", "dataset=demo", "model.fuse=mean,max", "--plan"]) == 2
    assert "model.fuse: should be 'mul', 'avg' or 'max', not 'mean'" in capsys.readouterr().err


def test_claimed_output_is_rejected_and_released(capsys):
    with claim_new_file("features.npz"):
        assert main(["embed", "weights=run", "images=crops"]) == 2
    assert "another job is writing features.npz" in capsys.readouterr().err
    assert not list(Path().iterdir())
    with claim_new_file("features.npz") as output:
        output.touch()
    with pytest.raises(ReidError, match="already exists"), claim_new_file("features.npz"):
        pass


def test_error_message_escapes_control_characters(capsys):
    assert main(["embed", "weights=run", "images=a\x1b]0;title\x07"]) == 2
    assert r"a\x1b]0;title\x07" in capsys.readouterr().err
