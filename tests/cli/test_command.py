import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from reidzoo.cli.main import main

TINY_DATASET = "dataset=demo dataset.identities=8 dataset.shots=2"


def test_help_and_list_do_not_import_torch():
    code = (
        "import sys; from reidzoo.cli.main import main\n"
        "for arguments in [], ['--help'], ['train', '--help'], ['list']: main(arguments); print('torch' in sys.modules)"
    )
    *outputs, _ = subprocess.check_output([sys.executable, "-c", code], text=True).split("False\n")
    assert ["gltt" in output for output in outputs] == [True] * 4


def test_evaluate_prints_the_metrics_that_train_printed(capsys):
    assert main(f"train model=osnet_x0_25 preset=small {TINY_DATASET} train.max_steps=1".split()) == 0
    train_output, (run,) = capsys.readouterr().out, Path("runs").iterdir()
    assert main(f"evaluate weights={run} {TINY_DATASET} output=scores rerank=none".split()) == 0
    assert capsys.readouterr().out == train_output
    assert f"mAP {100 * json.loads(Path('scores/metrics.json').read_text())['mAP']:.2f}" in train_output


def test_train_prints_nothing_at_exit():
    arguments = f"-m reidzoo train model=osnet_x0_25 preset=small {TINY_DATASET} train.max_steps=1".split()
    output = subprocess.check_output([sys.executable, "-u", *arguments], stderr=subprocess.STDOUT, text=True)
    assert output.endswith("gallery of 32\n")


def test_killed_train_reports_no_leaked_semaphore():
    arguments = f"-m reidzoo train model=osnet_x0_25 preset=small {TINY_DATASET} train.epochs=1000".split()
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True) as process:
        has_started = any("images/s" in line for line in process.stderr)
        process.kill()
        # This reads until multiprocessing's resource tracker, which inherits the pipe, has exited too.
        assert "leaked" not in process.stderr.read()
    assert has_started


def test_cfg_prints_the_config_without_running(capsys):
    assert main(["train", "model=gltt", "--cfg", "job"]) == 0
    assert "tokens: 3" in capsys.readouterr().out
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("list model", "Did you mean 'models'"),
        ("train model=gltt", "dataset="),
        ("train model=gltt dataset=msmt17", "MSMT17 was not found"),
        ("train model=gltt dataset=demo device=gpu", "unknown device"),
        ("train resume=nowhere", "nowhere"),
        ("evaluate weights=nowhere dataset=demo", "no checkpoint"),
        ("train -m model=gltt", "not key=value"),
        ("embed images=crops/absent weights=run", "no file or directory"),
        ("embed weights=run", "exactly one of images="),
        ("index weights=run images=crops", "output=FILE"),
        ("index gallery=g missing=dorp images=crops", "missing: should be 'error', 'drop' or 'keep'"),
        ("search image=a.jpg", "gallery= is required"),
        ("search gallery=g image=a.jpg", "no file at a.jpg"),
        ("search gallery=g image=a.jpg tpo=3", "Did you mean 'top'"),
        ("search gallery=g image=a.jpg top=many", "top: should be a valid integer"),
        ("search gallery=g image=a.jpg format=csv", "format: should be 'table' or 'json'"),
        ("calibrate weights=run dataset=demo root=crops", "unknown key 'root'"),
        ("calibrate dataset=demo", "weights= is required"),
    ],
)
def test_error_prints_one_line_and_exits_with_status_2(line, message, capsys):
    assert main(line.split()) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error


def test_inspect_lists_every_unreadable_file(capsys):
    Image.new("RGB", (4, 8)).save("good.png")
    Path("empty.png").touch()
    Path("text.png").write_text("text")
    Image.new("RGB", (8, 8)).save("other.png")
    rows = "good.png,1,query\nempty.png,1,gallery\ntext.png,2,query\nother.png,3,gallery\n"
    Path("t.csv").write_text(f"path,identity,split\n{rows}")
    assert main(["inspect", "dataset=table", "dataset.root=t.csv"]) == 2
    captured = capsys.readouterr()
    assert all(part in captured.out for part in ("empty.png", "text.png", "1 queries have no valid match"))
    assert "2 of 4 images" in captured.err
