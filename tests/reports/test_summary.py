"""The summary table for a paper, and the escaping of user-provided text in every format."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from reidzoo import report
from reidzoo.reports.summary import MISSING

SPECIAL_LABELS = ["=1+1", "<script>a & b</script>", "_50% | $x^$ \\ {#~}", "[红] *b* --"]


def read_summaries():
    """Return each Markdown summary as its lines of cells, the header first."""
    blocks = report("runs").read_text().partition("# Details")[0].split("\n\n")
    tables = [[line[2:-2].split(" | ") for line in block.splitlines()] for block in blocks if block.startswith("| ")]
    return [[header, *lines] for header, _, *lines in tables]


def test_summary_has_methods_as_rows_and_datasets_as_column_groups(write_run, skip_charts):
    for seed in range(3):
        write_run(0.90 + 0.01 * seed, seed, "bot", mAP=0.80)
        write_run(0.89, seed, "resnet50_lml", mAP=0.81 + 0.02 * seed)
    write_run(0.7, 0, "resnet50_lml", "msmt17", variant="V1")
    assert read_summaries() == [
        [
            ["Method", "Market-1501 Rank-1", "Market-1501 mAP", "MSMT17 (V1) Rank-1", "MSMT17 (V1) mAP"],
            ["bot", "**91.0** ± 1.0", "80.0 ± 0.0", MISSING, MISSING],
            ["resnet50_lml", "89.0 ± 0.0", "**83.0** ± 2.0", "70.0", "70.0"],
            ["bot: the paper's figure", "94.5", "85.9", MISSING, MISSING],
        ]
    ]
    latex, page = (Path("runs", name).read_text() for name in ("results.tex", "report.html"))
    assert r"\cmidrule(lr){2-3} \cmidrule(lr){4-5}" in latex
    assert re.findall(r"\\textbf\{(.*?)\}", latex) == re.findall("<strong>(.*?)</strong>", page) == ["91.0", "83.0"]
    assert all("over 3 seeds" in text and "lml on MSMT17 has 1." in text for text in (latex, page))


def test_scores_that_are_equal_as_printed_are_all_bold(write_run, skip_charts):
    for label, score in (("a", 0.5001), ("b", 0.5004), ("c", 0.09)):
        write_run(score, dataset="demo", label=label)
    assert [line[1] for line in read_summaries()[0][1:]] == ["**50.0**", "**50.0**", "9.0"]


def test_incomparable_scores_never_share_a_column(write_run, skip_charts):
    write_run(0.5, model="resnet50_lml", reranked=0.9)
    write_run(0.6, model="osnet_lml", ap="trapezoid")
    unreranked, reranked = read_summaries()
    assert unreranked[0][3] == "Market-1501 (trapezoid AP) Rank-1"
    assert [line[1::2] for line in unreranked[1:]] == [["50.0", MISSING], [MISSING, "60.0"]]
    assert reranked[1:] == [["resnet50_lml", "50.0", "90.0"]]


def test_row_holds_the_same_overrides_on_every_dataset(write_run, skip_charts):
    write_run(0.1, dataset="demo")
    write_run(0.2, dataset="demo", settings={"optimizer.lr": 0.5})
    write_run(0.3, dataset="msmt17", settings={"optimizer.lr": 0.5})
    write_run(0.4, dataset="cuhk03", settings={"preset": "paper"})  # the default
    assert [[line[0], *line[1::2]] for line in read_summaries()[0][1:]] == [
        ["gltt", "10.0", MISSING, "40.0"],
        ["gltt optimizer.lr=0.5", "**20.0**", "30.0", MISSING],
    ]


def test_recipe_settings_that_differ_between_datasets_are_noted(write_run, skip_charts):
    for dataset in ("demo", "vehicleid"):
        write_run(0.5, model="bot", dataset=dataset)
    assert read_summaries()[0][1:] == [["bot", *["50.0"] * 4]]
    assert "Settings of bot that differ between columns: model.image_size." in Path("runs/results.md").read_text()


def test_wide_summary_is_split_between_datasets(write_run, skip_charts):
    for dataset in ("sysu", "llcm"):
        for protocol in "abc":
            write_run(0.5, model="agw", dataset=dataset, seed=ord(protocol), protocol=protocol)
    headers = [[title.split()[0] for title in summary[0][1::2]] for summary in read_summaries()]
    assert headers == [["SYSU-MM01"] * 3, ["LLCM"] * 3]


@pytest.fixture
def special_runs(write_run):
    for label in SPECIAL_LABELS:
        write_run(0.5, label=label, variant="a_b & 5%.csv", images_per_second=9)


@pytest.mark.filterwarnings("ignore:Glyph .* missing from font")  # matplotlib's own font has no Chinese
def test_user_text_is_escaped_in_every_format(special_runs, read_rows, parse_page):
    assert [row["method"] for row in read_rows()] == ["'=1+1", *SPECIAL_LABELS[1:]]
    page = parse_page("runs/report.html")
    assert all(page.texts.count(label) == 2 for label in SPECIAL_LABELS)
    assert "script" not in dict(page.tags)
    assert all(link.startswith("data:") for _, tag in page.tags for key, link in tag.items() if key in ("src", "href"))
    markdown, latex = (Path("runs", name).read_text() for name in ("results.md", "results.tex"))
    assert markdown.count(r"| \<script\>a \& b\</script\> |") == markdown.count(r"| \_50% \| \$x^\$ \\ {\#\~} |") == 2
    assert latex.count(r"\_50\% \textbar{} \$x\textasciicircum{}\$ \textbackslash{} \{\#") == 2


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(special_runs, skip_charts):
    report("runs")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "runs/results.tex"]
    result = subprocess.run(command, capture_output=True)
    assert result.returncode == 0, result.stdout[-1000:]
