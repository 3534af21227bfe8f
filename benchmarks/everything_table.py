"""everything.py's figures as a Markdown table, and its targets."""

from typing import Any

from harness import Targets

TARGET = 2
JOBS = ("train", "evaluate", "embed", "index", "search", "export")
NAMES = {"fastreid": "fast-reid", "transreid": "TransReID", "deen": "DEEN", "plain": "plain loop"}
COLUMNS = ("Model", "Size", "Command, s", "GB", "Ratio", "Python, ms", "Ratio", "In fp32", "Floor, ms", "Fastest peer")


def _select_rows(figures: dict[str, Any], job: str = "") -> dict[str, list[dict[str, Any]]]:
    """By model, the small size first."""
    models = sorted(figures["models"].items())
    result = {model: [row for name, row in rows.items() if name.startswith(job)] for model, rows in models}
    return {model: rows for model, rows in result.items() if rows}


def _compute_ratios(row: dict[str, Any]) -> tuple[list[float], list[str]]:
    """The ratios for the command, the Python call and the call in float32, and the peer behind each."""
    peers = {name: result for name, result in row.items() if name not in ("auto", "fp32", "work")}
    forms = ("auto", "command"), ("auto", "python"), ("fp32" if "fp32" in row else "auto", "python")
    fastest = [min(peers, key=lambda name, form=form: peers[name][form]) for _, form in forms]
    return [
        peers[name][form] / row[precision][form] for name, (precision, form) in zip(fastest, forms, strict=True)
    ], fastest


def _format_milliseconds(seconds: float) -> str:
    return f"{float(f'{1e3 * seconds:.2g}'):,g}"


def _format_ratio(ratio: float) -> str:
    text = f"{int(10 * ratio) / 10}"  # 1.99 is a miss
    return text if ratio >= TARGET else f"**{text}**"


def _format_cells(row: dict[str, Any], rates: dict[str, float]) -> list[str]:
    actual, workload = row["auto"], row["work"]
    command, python, float32 = map(_format_ratio, _compute_ratios(row)[0])
    lower_bound = workload.get("gigaflops", 0) / rates["gflops"] + workload.get("gb_read", 0) / rates["gb_read"]
    as_command = [f"{actual['command']:.1f}", f"{actual['gb']:.1f}", command]
    as_call = [
        _format_milliseconds(actual["python"]),
        python,
        float32.strip("*"),
        _format_milliseconds(lower_bound) * bool(lower_bound),
    ]
    return [f"{workload['size']:,}" * bool(workload["size"]), *as_command, *as_call]


def print_table(figures: dict[str, Any]) -> None:
    rates = figures["start"]
    for job in JOBS:
        lines: list[Any] = [COLUMNS, ["---"] * len(COLUMNS)]
        for model, rows in _select_rows(figures, job).items():
            cells = (
                " / ".join(filter(None, sizes))
                for sizes in zip(*(_format_cells(row, rates) for row in rows), strict=True)
            )
            peers = sorted({NAMES.get(name, name) for row in rows for name in _compute_ratios(row)[1]})
            lines.append([f"`{model}`", *cells, ", ".join(peers)])
        print(f"### `{job}`\n", *(f"| {' | '.join(line)} |" for line in lines), "", sep="\n")
    print("### A model's first command\n\n| Model | `index` of 16, s | Ratio |\n| --- | --- | --- |")
    for model, (row,) in _select_rows(figures, "index small").items():
        ratio = _compute_ratios(row)[0][0] * row["auto"]["command"] / row["auto"]["first_use"]
        print(f"| `{model}` | {row['auto']['first_use']:.1f} | {_format_ratio(ratio)} |")
    print()
    for runs, result in figures.get("report", {}).items():
        print(
            "`report` on {} runs: {command:.1f} s and {gb:.1f} GB, or {python:.1f} s from Python.".format(
                runs, **result
            )
        )
    print(
        "Importing torch: {torch:.2f} s. A large product: {gflops:.0f} GFLOP/s. Memory: {gb_read:.0f} GB/s.".format(
            **rates
        )
    )


def check_targets(figures: dict[str, Any]) -> int:
    targets, rows = Targets(), [row for rows in _select_rows(figures).values() for row in rows]
    for index, form in enumerate(("commands", "Python calls")):
        misses = sum(_compute_ratios(row)[0][index] < TARGET for row in rows)
        targets.check(f"of {len(rows)} {form}, those under {TARGET} times the fastest peer", misses, at_most=0)
    waiting = max((row["auto"].get("waiting", 0) for row in rows), default=0)
    targets.check("percent of training spent waiting for data, at most", 100 * waiting, at_most=5)
    for command in ("--help", "list"):
        targets.check(f"seconds for `reidzoo {command}`", figures["start"][command], at_most=0.5)
    return targets.missed
