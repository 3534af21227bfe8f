from pathlib import Path

import pytest

from reidzoo import ReidError, build_dataset


def read_image_bytes(**options):
    return [Path(path).read_bytes() for path in build_dataset("demo", identities=2, **options).train.source]


def test_images_depend_only_on_seed(monkeypatch):
    first = read_image_bytes()
    monkeypatch.setenv("REIDZOO_CACHE", "another cache")
    assert read_image_bytes() == first
    assert not set(read_image_bytes(seed=1)) & set(first)


def test_holdout_moves_identities_out_of_training():
    full, split = build_dataset("demo", identities=8, shots=2), build_dataset("demo", identities=8, shots=2, holdout=3)
    training, holdout = ({Path(path).name[:4] for path in table.source} for table in (split.train, split.test))
    assert (len(training), len(holdout), training & holdout) == (5, 3, set())
    assert sorted([*split.train.source, *split.test.source]) == sorted(full.train.source)
    assert set(split.train.identity) == set(range(5))
    with pytest.raises(ReidError, match="cannot hold out 8 of 8"):
        build_dataset("demo", identities=8, shots=2, holdout=8)
