"""The text that commands print for their results."""

import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reidzoo.jobs.search import SearchResult
    from reidzoo.zoo.calibration_file import Calibration

_GALLERY_SIZES = (10, 100, 1000, 10_000, 100_000)


def format_components(category: str, summaries: dict[str, str]) -> str:
    """Format the result of `list_components`."""
    if category == "papers":  # each line names its model
        return "\n".join(summaries.values())
    name_length = max(14, *map(len, summaries))
    return "\n".join([category, *(f"  {name:<{name_length}}  {summary}" for name, summary in summaries.items())])


def format_matches(matches: "SearchResult", output_format: str) -> str:
    """Format the result of `search_gallery` as `"table"` or `"json"`."""
    if output_format == "json":
        return json.dumps([match._asdict() for match in matches], indent=2)
    if matches.best_score is None:
        return "No match. The gallery is empty."
    if not matches:
        return f"No match. The best score is {matches.best_score:.3f}. Add threshold=none to list the nearest images."
    rows = (
        f"{rank:>4}  {score:6.3f}  {path if path.isprintable() else ascii(path)}"
        for rank, (path, score) in enumerate(matches, 1)
    )
    return "\n".join(["rank   score  path", *rows])


def format_calibration(search_type: str, calibration: "Calibration") -> str:
    """Format one calibration as a table of thresholds by gallery size, followed by its true-match rate."""
    lines = [
        f"{search_type}, estimated from {calibration.identities:,} identities, "
        f"for images_each={calibration.images_each:g}",
        "  gallery size  threshold  false-match rate",
    ]
    for size in sorted({*_GALLERY_SIZES, calibration.gallery_size}):
        score, rate = calibration.threshold(size)
        lines.append(f"  {size:>12,}  {score:>9.3f}  {rate:>16.2%}{' *' if rate > 1.1 * calibration.rate else ''}")
    if any(line.endswith("*") for line in lines):
        lines.append(f"* Above rate={calibration.rate:g}. Estimating a lower rate needs more labeled identities.")
    if calibration.true_match_rate is None:
        lines.append("The true-match rate is unknown, because no query has another image of its identity to match.")
    else:
        lines.append(
            f"{calibration.true_match_rate:.0%} of known identities are found in the labeled gallery of "
            f"{calibration.gallery_size:,} images. This true-match rate falls with a larger gallery or fewer images "
            "per identity. To raise it, raise rate= or train the model further."
        )
    return "\n".join(lines)
