"""Selected columns, LaTeX labels, plots against a setting, and the figure files."""

import re
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from reidzoo import ReidError, report
from reidzoo.cli.main import main
from reidzoo.jobs.figure_files import replace_figures
from reidzoo.reports import table_charts
from reidzoo.reports.summary import MISSING


@pytest.fixture
def plot_setting(monkeypatch):
    """Return a function that plots runs/ against a setting, and returns the axes and the legend's handles."""
    calls = []
    monkeypatch.setattr(table_charts, "_iter_table_charts", lambda _: ())
    monkeypatch.setattr(table_charts, "render_axes", lambda *call: calls.append(call) or {"svg": b""})
    monkeypatch.setattr("reidzoo.reports.tables.count_gigaflops", lambda _: None)

    def plot(key, **settings):
        report("runs", plot=key, **settings)
        return calls.pop()

    return plot


def test_columns_select_and_order_the_cells(write_run, skip_charts, capsys):
    for dataset, speed in (("market1501", 10), ("demo", 20)):
        write_run(0.5, model="bot", dataset=dataset, mINP=0.25, parameters=2e6, images_per_second=speed)
    assert main(["report", "runs=runs", "columns=parameters,mINP,mAP,images_per_second"]) == 0
    lines = capsys.readouterr().out.splitlines()
    titles = [f"{dataset} {name}" for dataset in ("Market-1501", "demo") for name in ("mINP", "mAP", "Images/s")]
    assert lines[2].startswith("mINP and mAP (%)")
    assert lines[4] == f"| Method | {' | '.join(titles)} | Parameters (M) |"
    assert lines[6] == "| bot | 25.0 | 50.0 | 10.00 | 25.0 | 50.0 | 20.00 | 2.00 |"
    assert lines[7] == f"| bot: the paper's figure | {MISSING} | 85.9 |" + f" {MISSING} |" * 5
    assert "| Method | Seeds | mINP | mAP | Parameters (M) | Images/s |" in lines
    assert r"\cmidrule(lr){2-4} \cmidrule(lr){5-7}" + "\n" in Path("runs/results.tex").read_text()


def test_only_an_explicit_label_is_raw_latex(write_run, skip_charts):
    latex = r"\textbf{Ours} ${\cal L}_2$ 5\%"
    for label in ("ours", latex):
        write_run(0.5, dataset="demo", label=label, departures=[label])
    Path("labels.yaml").write_text(f"ours: '{latex}'\r\n", encoding="utf-8-sig")
    for labels in ("labels.yaml", {"ours": latex}):
        assert "| ours |" in report("runs", latex_labels=labels).read_text()
        text = Path("runs/results.tex").read_text()
        assert text.count(f"\n{{{latex}}} & ") == text.count("\n" + r"\textbackslash{}textbf\{Ours\}") == 2
        assert f"Departs from the paper (ours): {{{latex}}}." in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": "rank1,map"}, "unknown column 'map'. Did you mean 'mAP'"),
        ({"columns": ["mAP", "mAP"]}, "mAP twice"),
        ({"columns": ["gflops"]}, "no metric"),
        ({"latex_labels": {"glt": "x"}}, "unknown row 'glt'. Did you mean 'gltt'"),
        ({"latex_labels": {"gltt": "50%"}}, "unescaped %"),
        ({"latex_labels": {"gltt": "}{"}}, "unmatched"),
        ({"latex_labels": {"gltt": "$x"}}, "unmatched"),
        ({"latex_labels": {"gltt": "\textbf{x}"}}, "raw string"),
        ({"latex_labels": {"gltt": ["x"]}}, "must map"),
        ({"latex_labels": "absent.yaml"}, "cannot read absent.yaml"),
        ({"plot": "model.token"}, "Did you mean 'model.tokens'"),
        ({"plot": "model.tokens"}, "two values or more"),
        ({"plot": "seed"}, "averages over seeds"),
        ({"plot": "model.tokens", "plot_metric": "rank2"}, "unknown plot_metric 'rank2'"),
        ({"queries": 3}, "Add compare="),
    ],
)
def test_invalid_argument_raises_error_and_writes_nothing(arguments, message, write_run, plot_setting):
    write_run(0.5)
    with pytest.raises(ReidError, match=re.escape(message)):
        report("runs", output="paper", **arguments)
    assert not Path("paper").exists()


def test_plot_shows_mean_and_deviation_for_each_other_override(write_run, plot_setting):
    for model, offset in (("bot", 0.0), ("vit", 0.1)):
        for learning_rate, score in ((0.1, 0.3), (0.001, 0.5)):
            for seed in range(2):
                write_run(0.9, seed, model, settings={"optimizer.lr": learning_rate}, mINP=offset + score + 0.02 * seed)
    axes, handles = plot_setting("optimizer.lr", plot_metric="mINP")
    assert (axes.get_xscale(), axes.get_ylabel(), list(handles)) == ("log", "mINP (%)", ["bot", "vit"])
    assert handles["bot"].get_xydata() == pytest.approx(np.array([[0.001, 51], [0.1, 31]]))
    assert handles["vit"].get_xydata() == pytest.approx(np.array([[0.001, 61], [0.1, 41]]))
    assert axes.collections[0].get_segments()[0][:, 1] == pytest.approx([51 - 2**0.5, 51 + 2**0.5])
    axes, handles = plot_setting("model")
    assert [label.get_text() for label in axes.get_xticklabels()] == ["bot", "vit"]
    assert list(handles) == ["optimizer.lr=0.1", "optimizer.lr=0.001"]


def test_plot_includes_default_value_and_row_without_the_setting(write_run, plot_setting):
    write_run(0.4, model="bot", label="no triplet", settings={"losses.triplet": False})
    write_run(0.5, model="bot", label="triplet, default")
    write_run(0.6, model="bot", label="triplet, wide", settings={"losses.triplet.margin": 0.9})
    _, handles = plot_setting("losses.triplet.margin")
    assert handles["triplet"].get_xydata() == pytest.approx(np.array([[0.3, 50], [0.9, 60]]))
    assert handles["no triplet"].get_ydata() == pytest.approx([40, 40])


def test_cross_domain_result_is_the_mean_over_the_training_trials(write_run, read_rows, skip_charts):
    scores = {"rank5": 1, "rank10": 1, "mINP": 1, "cmc": [1] * 20, "queries": 1, "other_protocols": []}
    scores |= {"name": "llcm", "dataset": "llcm", "content": "llcm test", "trained_on": "regdb", "model": "agw"}
    scores |= {"protocol": "all", "variant": "", "ap": "plain", "unmatched": "skip", "departures": []}
    for trial, score in ((1, 0.2), (2, 0.4)):
        settings = {"dataset.trial": trial, "test.datasets": ["llcm"]}
        further = [scores | {"rank1": score, "mAP": score}]
        write_run(0.9, 0, "agw", "regdb", settings, trained_on="regdb", other_datasets=further)
    _, row = read_rows()
    assert (row["source"], row["seeds"], float(row["mAP"])) == ("regdb", "1", pytest.approx(0.3))
    assert "| RegDB → LLCM (all) mAP |" in Path("runs/results.md").read_text(encoding="utf-8")


def test_chart_is_one_column_wide_with_truetype_fonts(write_run, monkeypatch):
    monkeypatch.setattr("reidzoo.reports.tables.count_gigaflops", lambda _: None)
    write_run(0.5, label="a long label with $ that has to be wrapped " * 2)
    font_type = matplotlib.rcParams["pdf.fonttype"]
    report("runs")
    pdf = Path("runs/figures/cmc-market1501.pdf").read_bytes()
    assert re.findall(rb"/Subtype /(Type3|CIDFontType2)", pdf) == [b"CIDFontType2"]
    assert ElementTree.parse("runs/figures/cmc-market1501.svg").getroot().get("width") == "234pt"
    assert matplotlib.rcParams["pdf.fonttype"] == font_type


def test_only_unchanged_figures_of_the_last_report_are_replaced():
    def read_files():
        return {path.name: path.read_bytes() for path in directory.glob("*.pdf")}

    directory = Path("figures")
    replace_figures(directory, dict.fromkeys(("a.pdf", "edited.pdf", "outdated.pdf"), b"first"))
    user_files = {"edited.pdf": b"edited", "copy.pdf": b"first"}
    for name, data in user_files.items():
        (directory / name).write_bytes(data)
    expected = read_files()
    for name in user_files:
        with pytest.raises(ReidError, match=f"{name} is not part of a reidzoo report"):
            replace_figures(directory, {"a.pdf": b"second", name: b"second"})
    assert read_files() == expected
    replace_figures(directory, {"a.pdf": b"second"})
    assert read_files() == user_files | {"a.pdf": b"second"}
