"""The report as a LaTeX document, whose tables can be pasted into a paper that loads booktabs and graphicx."""

import re
import secrets
import textwrap
from collections.abc import Mapping, Sequence
from itertools import accumulate

from reidzoo.core.errors import ReidError, make_unknown_name_error
from reidzoo.reports.cells import LEGEND, build_cells
from reidzoo.reports.summary import MISSING, Cell, Summary, build_shared_labels, build_summaries, list_source_notes
from reidzoo.reports.tables import ARROW, Row, Table

SUBTITLE_LINE_LENGTH = 20  # characters that fit above one column group
_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break it would start an optional argument
    "*": "{*}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
    ARROW: r"$\rightarrow$",
    MISSING: r"\textendash{}",
}


def format_latex(
    tables: Sequence[Table], failures: Sequence[str], columns: Sequence[str] | None, latex_labels: Mapping[str, str]
) -> str:
    """Return a document with the `failures`, the summaries, and then each of `tables` in detail.

    The values of `latex_labels`, by a row's label in the summary, are the only text that is not escaped.
    """
    labels = build_shared_labels(tables)
    for label in latex_labels:
        if label not in labels.values():
            raise ReidError(f"latex_labels: {make_unknown_name_error('row', label, labels.values())}")
    # A label also occurs within notes, so it passes through escaping as a placeholder that no other text can contain.
    placeholders = {label: secrets.token_hex() for label in latex_labels}
    replacements = {placeholders[label]: _format_label(label, latex) for label, latex in latex_labels.items()}
    summary_labels = {row: placeholders.get(label, label) for row, label in labels.items()}
    detail_labels = {row: placeholders.get(label, row.label) for row, label in labels.items()}
    lines = [
        r"\documentclass{article}",
        r"\usepackage[T1]{fontenc}",
        r"\usepackage[margin=2cm]{geometry}",
        r"\usepackage{booktabs,graphicx}",
        r"\begin{document}",
        *(rf"\textbf{{Missing:}} {_escape_text(failure)}\par" for failure in failures),
    ]
    floats = [_format_summary(summary) for summary in build_summaries(tables, columns, summary_labels)]
    floats += [_format_details(table, columns, detail_labels) for table in tables]
    for text in floats:
        lines += ["", text, *([r"\clearpage"] if len(floats) > 8 else [])]  # LaTeX queues only so many floats
    document = "\n".join([*lines, "", _escape_text(LEGEND), r"\end{document}"]) + "\n"
    for placeholder, latex in replacements.items():
        document = document.replace(placeholder, latex)
    return document


def _format_label(label: str, latex: str) -> str:
    """Return `latex` as a group. Raise `ReidError` if it would break the rest of the table."""
    latex = latex.strip(" \n")
    syntax = re.sub(r"\\.", "", latex)  # without escaped characters
    depths = list(accumulate((character == "{") - (character == "}") for character in f" {syntax}"))
    if not latex:
        error = "is empty"
    elif any(character < " " for character in latex):
        error = "has a control character. In YAML use single quotes, and in Python a raw string"
    elif match := re.search(r"[%&#]", syntax):
        error = rf"has an unescaped {match[0]}. Write \{match[0]}"
    elif min(depths) < 0 or depths[-1] or syntax.count("$") % 2 or "\\" in syntax:
        error = "has an unmatched brace, dollar sign or backslash"
    else:
        return f"{{{latex}}}"  # so that a font switch ends with the label, and a leading bracket is no argument
    raise ReidError(f"latex_labels: the LaTeX for '{label}' {error}.")


def _format_summary(summary: Summary) -> str:
    headings, rules, column_titles = [""], [], list[str]()
    for title, subtitle, group_titles in summary.groups:
        title_lines = [_escape_text(line) for line in title.replace(f" {ARROW}", f"\n{ARROW}").split("\n")]
        heading = title_lines[0]
        if subtitle or len(title_lines) > 1:
            subtitles = (rf"\scriptsize {_escape_text(line)}" for line in textwrap.wrap(subtitle, SUBTITLE_LINE_LENGTH))
            heading = r"\begin{tabular}[t]{@{}c@{}}" + r"\\[-2pt]".join([*title_lines, *subtitles]) + r"\end{tabular}"
        headings.append(rf"\multicolumn{{{len(group_titles)}}}{{c}}{{{heading}}}")
        if title:
            rules.append(rf"\cmidrule(lr){{{2 + len(column_titles)}-{1 + len(column_titles) + len(group_titles)}}}")
        column_titles += group_titles
    body = [_format_line(headings), " ".join(rules), _format_line(["Method", *column_titles])]
    for rows in filter(None, (summary.rows, summary.paper_rows)):
        body.append(r"\midrule")
        for label, cells in rows:
            body.append(_format_line([_escape_text(label), *map(_format_cell, cells)]))
    return _format_float(summary.caption, "l" + "c" * len(column_titles), body, summary.notes)


def _format_cell(cell: Cell) -> str:
    mean = rf"\textbf{{{cell.mean}}}" if cell.is_best else _escape_text(cell.mean)
    return mean + (cell.spread and rf"\,{{\scriptsize$\pm${cell.spread}}}")


def _format_details(table: Table, columns: Sequence[str] | None, labels: dict[Row, str]) -> str:
    cells = build_cells(table, columns)
    for line, row in zip(cells[1:], table.rows, strict=False):
        line[0] = labels[row]
    header, *lines = (_format_line([_escape_text(cell) for cell in line]) for line in cells)
    alignments = "l" + "r" * (len(cells[0]) - 1)
    notes = list_source_notes([table], labels)
    return _format_float(f"{table.title}.", alignments, [header, r"\midrule", *lines], notes)


def _format_float(caption: str, alignments: str, body: Sequence[str], notes: Sequence[str]) -> str:
    lines = [
        r"\begin{table}[!ht]",
        r"\centering",
        rf"\caption{{{_escape_text(caption)}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",  # shrinks, but never enlarges
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
    ]
    if notes:
        lines.append(rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {_escape_text(' '.join(notes))}}}")
    return "\n".join([*lines, r"\end{table}"])


def _format_line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _escape_text(text: str) -> str:
    """pdfLaTeX stops at a character that it has no font for, so those beyond Latin-1 become their code points."""
    characters = (
        _ESCAPES.get(char, char if char.isprintable() and ord(char) < 0x100 else f"(U+{ord(char):04X})")
        for char in " ".join(text.split())
    )
    return "".join(characters).replace("--", "-{}-{}").replace(",,", ",{},{}")  # these would be ligatures
