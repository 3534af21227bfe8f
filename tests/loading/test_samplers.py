"""The registered `identity` and `random` samplers."""

from collections import Counter

import numpy as np
import pytest

from reidzoo import ReidError
from reidzoo.core.registry import SAMPLERS
from reidzoo.core.samples import SampleTable

SIZES = [1, 3, 4, 9, 12, 30, 8, 8]
TABLE = SampleTable.from_images(("", identity, None) for identity, size in enumerate(SIZES) for _ in range(size))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("spread", [False, True])
def test_batches_have_distinct_identities_until_too_few_remain(seed, spread):
    plan = SAMPLERS.build({"name": "identity", "spread": spread}, TABLE, 12).epoch(np.random.default_rng(seed))
    for rows in plan:
        assert list(Counter(TABLE.identity[rows].tolist()).values()) == [4, 4, 4]
    rows = np.concatenate(plan)
    used_group_counts = np.bincount(TABLE.identity[rows], minlength=len(SIZES)) // 4
    assert (used_group_counts < np.maximum(1, np.array(SIZES) // 4)).sum() < 3
    unrepeated_rows = rows[TABLE.identity[rows] >= 2]
    assert len(set(unrepeated_rows)) == len(unrepeated_rows)


def test_spread_samples_rare_identities_throughout_the_epoch():
    table = SampleTable.from_images(
        ("", identity, None) for identity in range(420) for _ in range(4 if identity >= 20 else 80)
    )

    def compute_rare_fraction_of_second_half(spread):
        rows = np.concatenate(
            SAMPLERS.build({"name": "identity", "spread": spread}, table, 8).epoch(np.random.default_rng(0))
        )
        return (table.identity[rows[len(rows) // 2 :]] >= 20).mean()

    assert compute_rare_fraction_of_second_half(False) < 0.3 < 0.4 < compute_rare_fraction_of_second_half(True) < 0.6


@pytest.mark.parametrize("name", ["identity", "random"])
def test_batches_depend_only_on_the_generator(name):
    sampler = SAMPLERS.build({"name": name}, TABLE, 8)
    first, other, repeated = (np.concatenate(sampler.epoch(np.random.default_rng(seed))).tolist() for seed in (0, 1, 0))
    assert first == repeated != other


@pytest.mark.parametrize(
    ("name", "batch_size", "message"),
    [
        ("identity", 64, "needs 16 identities, but the training set has 8. Use train.batch_size=32"),
        ("identity", 10, "Use train.batch_size=8"),
        ("identity", 4, "Use train.batch_size=8"),
        ("random", 100, "Use train.batch_size=75"),
    ],
)
def test_invalid_batch_size_raises_error_with_a_valid_one(name, batch_size, message):
    with pytest.raises(ReidError, match=message):
        SAMPLERS.build({"name": name}, TABLE, batch_size)


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("sizes", [[3000] + [2] * 20, [100] * 3 + [4] * 6, [8] * 10])
def test_refilled_epoch_is_as_large_as_the_table(sizes, spread):
    table = SampleTable.from_images(("", identity, None) for identity, size in enumerate(sizes) for _ in range(size))
    sampler = SAMPLERS.build({"name": "identity", "spread": spread, "refill": True}, table, 16)
    plan = sampler.epoch(np.random.default_rng(0))
    assert len(plan) == sum(max(4, size) for size in sizes) // 16
    assert all(list(Counter(table.identity[rows].tolist()).values()) == [4] * 4 for rows in plan)
    assert len(set(table.identity[np.concatenate(plan)])) == len(sizes)
