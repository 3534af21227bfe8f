"""The columns that a report's tables can show."""

from collections.abc import Sequence

from reidzoo.core.errors import ReidError, make_unknown_name_error

METRIC_TITLES = {
    "rank1": "Rank-1",
    "rank5": "Rank-5",
    "rank10": "Rank-10",
    "rank20": "Rank-20",
    "mAP": "mAP",
    "mINP": "mINP",
}
COST_COLUMNS = {  # title and unit
    "parameters": ("Parameters (M)", 1e6),
    "gflops": ("GFLOPs", 1),
    "images_per_second": ("Images/s", 1),
    "peak_memory_gb": ("Peak GB", 1),
}
COLUMN_TITLES = METRIC_TITLES | {name: title for name, (title, _) in COST_COLUMNS.items()}
DETAIL_METRICS = ("rank1", "rank5", "rank10", "mAP", "mINP")  # in the CSV file, and by default in a detailed table


def require_valid_columns(columns: Sequence[str]) -> None:
    """Raise `ReidError` unless `columns` are distinct keys of `COLUMN_TITLES`, with a metric among them."""
    for name in columns:
        if name not in COLUMN_TITLES:
            raise make_unknown_name_error("column", name, COLUMN_TITLES)
        if columns.count(name) > 1:
            raise ReidError(f"columns lists {name} twice. Keep one.")
    if not METRIC_TITLES.keys() & columns:
        raise ReidError(f"columns has no metric. Add one of {', '.join(METRIC_TITLES)}.")


def format_cost(name: str, cost: float | None) -> str:
    """Format `cost` in the unit of the column `name`. An unknown cost is empty."""
    if cost is None:
        return ""
    cost /= COST_COLUMNS[name][1]
    return f"{cost:.{0 if cost >= 100 else 2}f}"
