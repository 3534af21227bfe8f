"""docs/paper.md runs as written, from the plugin to a compiled paper."""

import csv
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from reidzoo.cli.main import main
from reidzoo.core import plugins
from reidzoo.core.registry import LOSSES

PAGE = Path(__file__).parents[2] / "docs/paper.md"


@pytest.fixture
def unload_plugin(monkeypatch):
    LOSSES.list_summaries()
    monkeypatch.setattr(LOSSES, "_entries", dict(LOSSES._entries))
    monkeypatch.setattr(plugins, "_search_directories", {})
    yield
    sys.modules.pop("my_method", None)


def test_page_goes_from_plugin_to_paper(read_code_blocks, tiny_recipes, my_crops, unload_plugin, monkeypatch):
    monkeypatch.setattr("reidzoo.runtime.devices.Runtime.reset_peak_memory", lambda _: None)  # collects garbage
    blocks = read_code_blocks("paper.md")
    for language, code in blocks:
        if match := re.match(r"# (\S+)\n", code):
            Path(match[1]).write_text(code)
        for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
            with monkeypatch.context() as patch:
                if "output=paper " not in line:  # the page uses no other command's charts
                    patch.setattr("reidzoo.jobs.reporting.build_charts", lambda *_: [])
                assert main(shlex.split(line)[1:]) == 0, line

    assert "losses/spread" in next(Path("runs/ablation").glob("spread*/*/log.jsonl")).read_text()
    listed_files = re.findall(r"`((?:figures/|re)[\w-]+\.(?:pdf|tex|html))`", PAGE.read_text(encoding="utf-8"))
    assert len(listed_files) == 8
    assert [name for name in listed_files if not Path("paper", name).is_file()] == []
    printed_header = next(line for line in dict(blocks)["text"].splitlines() if line.startswith("|"))
    assert printed_header in Path("paper/results.md").read_text(encoding="utf-8")
    rows = csv.DictReader(Path("paper/transfer/results.csv").read_text().splitlines())
    assert [(row["source"], row["dataset"], row["method"], row["seeds"]) for row in rows] == [
        (source, dataset, label, "2")
        for source, dataset in (("", "demo"), ("demo", "demo"), ("demo", "folder"))
        for label in ("baseline", "spread 0.1", "spread 1", "spread 10")
    ]

    table = re.search(r"\\begin\{table\}.*?\\end\{table\}", Path("paper/results.tex").read_text(), re.S)[0]
    assert r"{+ $\mathcal{L}_s$, $\lambda = 10$} & " in table
    if shutil.which("pdflatex"):
        preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}"
        Path("main.tex").write_text(preamble + table + dict(blocks)["latex"] + r"\end{document}")
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "main.tex"]
        result = subprocess.run(command, capture_output=True)
        assert result.returncode == 0, result.stdout[-1000:]
