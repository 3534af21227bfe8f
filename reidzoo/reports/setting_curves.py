"""Grouping a report's rows into curves over one setting. The rows of a curve differ in no other override."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from reidzoo.config.effects import is_under
from reidzoo.config.overrides import NODE_KEYS, flatten_keys
from reidzoo.core.errors import ReidError, format_items, make_unknown_name_error
from reidzoo.reports.labels import describe_differences, list_differing_keys
from reidzoo.reports.tables import Row, Table

_STAGE_PREFIX = re.compile(r"^stages\.[^.]+\.(?=(?:optimizer|schedule|sampler|losses)\.)")


@dataclass(frozen=True)
class SettingCurves:
    """The content of one chart of a metric against a setting.

    Attributes:
        key: The setting.
        table: The table of the rows. For a `rerank` setting, where each value has its own table, the first.
        series: By label, the row at each value.
        reference_rows: The rows that do not have the setting, such as a baseline without that loss term.
    """

    key: str
    table: Table
    series: dict[str, dict[str, Row]]
    reference_rows: list[Row]

    @property
    def values(self) -> list[str]:
        """The values of all series."""
        return list(dict.fromkeys(value for rows in self.series.values() for value in rows))


def build_setting_curves(tables: Sequence[Table], key: str) -> list[SettingCurves]:
    """Return the curves of each benchmark on which the setting `key` has several values. Raise if there is none."""
    if is_under(key, "seed", "dataset"):
        reason = "a row averages over seeds" if key == "seed" else "each dataset has its own chart"
        raise ReidError(f"plot={key} cannot be an axis, because {reason}. Choose a setting that differs between rows.")
    full_key = f"{key}.name" if key in NODE_KEYS else key
    groups = defaultdict(list)
    for table in tables:
        spans_tables = is_under(key, "rerank") and table.benchmark.rerank
        groups[table.benchmark._replace(rerank="any") if spans_tables else table.benchmark].append(table)
    all_curves, known_keys, swept_keys = [], set[str](), dict[str, None]()
    for group in groups.values():
        settings = {row: _read_settings(row, table) for table in group for row in table.rows}
        known_keys.update(*settings.values())
        swept_keys |= dict.fromkeys(list_differing_keys([row.runs[0].overrides for row in settings]))
        rows = {row: values for row, values in settings.items() if full_key in values}
        if len({values[full_key] for values in rows.values()}) > 1:
            reference_rows = [row for row in settings if row not in rows]
            all_curves.append(SettingCurves(key, group[0], _build_series(rows, key, full_key), reference_rows))
    if all_curves:
        return all_curves
    hint = f"The rows differ in {format_items(swept_keys, 10)}." if swept_keys else "Sweep it with `reidzoo benchmark`."
    if full_key in known_keys:
        raise ReidError(f"plot={key} needs two values or more, and the rows of each table have one. {hint}")
    raise ReidError(f"plot={key}: {make_unknown_name_error('setting', key, known_keys)} {hint}")


def _read_settings(row: Row, table: Table) -> dict[str, str]:
    """Return the row's settings. One that is equal in every stage that has it is also under its short key."""
    run = row.runs[0]
    settings = {key: value for key, value in run.method.items() if " " not in key}
    if table.benchmark.rerank:
        settings |= {key: str(value) for key, value in flatten_keys(run.config.rerank, "rerank.")}
    values_by_key = defaultdict(set)
    for key, value in settings.items():
        values_by_key[_STAGE_PREFIX.sub("", key)].add(value)
    settings |= {key: values.pop() for key, values in values_by_key.items() if len(values) == 1}
    # Some overrides are in no config, such as the name of a recipe file or a removed loss term.
    return run.overrides | settings | {"model.name": run.overrides.get("model.name", run.metrics["model"])}


def _build_series(settings: dict[Row, dict[str, str]], key: str, full_key: str) -> dict[str, dict[str, Row]]:
    """Only overrides separate series, because a setting such as `preset` changes others through the recipe."""
    other_keys = ["model.name", *(name for row in settings for name in row.runs[0].overrides)]
    if key != "rerank":
        other_keys += [name for values in settings.values() for name in values if is_under(name, "rerank")]
    short_key = _STAGE_PREFIX.sub("", full_key)
    other_keys = [
        name for name in other_keys if name != short_key and full_key not in (name, _STAGE_PREFIX.sub("", name))
    ]
    groups: dict[tuple[tuple[str, str], ...], dict[str, Row]] = defaultdict(dict)
    for row, values in settings.items():
        identity = {name: values[name] for name in other_keys if name in values} | {"variant": row.label_parts.variant}
        if (first := groups[tuple(identity.items())].setdefault(values[full_key], row)) is not row:
            raise ReidError(
                f"plot={key}: the rows '{first.label}' and '{row.label}' have the same overrides, and both have "
                f"{key}={values[full_key]}. Set runs= to a directory that holds only one of them."
            )

    word = re.compile(rf" ({re.escape(key)}|{re.escape(full_key)})=\S+")
    labels = [_find_common_words([word.sub("", row.label) for row in rows.values()]) for rows in groups.values()]
    if not all(labels) or len(set(labels)) < len(labels):
        identities = [dict(identity) for identity in groups]
        names = [(identity.pop("model.name", ""), identity.pop("variant")) for identity in identities]
        labels = [
            " ".join(filter(None, [name, text, variant and f"({variant})"])) or "all models"
            for (name, variant), text in zip(names, describe_differences(identities), strict=True)
        ]
    return dict(zip(labels, groups.values(), strict=True))


def _find_common_words(labels: Sequence[str]) -> str:
    """Return the words that all `labels` start with."""
    columns = takewhile(lambda words: len(set(words)) == 1, zip(*map(str.split, labels), strict=False))
    return " ".join(words[0] for words in columns).rstrip(",:")
