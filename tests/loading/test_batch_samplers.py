"""`IdentitySampler` and `CrossModalSampler`: epochs, length and distributed sharding."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from reidzoo import CrossModalSampler, IdentitySampler, ReidError
from reidzoo.core.registry import SAMPLERS
from reidzoo.core.samples import SampleTable

LABELS = np.random.default_rng(0).permutation(np.repeat(np.arange(10), [1, 3, 4, 9, 12, 30, 8, 8, 16, 12]))
MODALITIES = np.arange(len(LABELS)) % 2


def build_identity_sampler(**options):
    return IdentitySampler(LABELS, batch_size=12, instances_per_identity=4, **options)


def build_cross_modal_sampler(**options):
    return CrossModalSampler(LABELS, MODALITIES, batch_size=12, instances_per_identity=2, **options)


BOTH_SAMPLERS = pytest.mark.parametrize("build_sampler", [build_identity_sampler, build_cross_modal_sampler])


@pytest.mark.parametrize("spread", [False, True])
def test_identity_sampler_has_a_constant_length_and_complete_groups(spread):
    sampler = build_identity_sampler(spread=spread)
    for _ in range(20):
        groups = LABELS[list(sampler)].reshape(-1, 3, 4)
        assert len(groups) == len(sampler) == 8  # 25 groups of 4 images
        assert (groups == groups[..., :1]).all()
        assert all(len(set(identities)) == 3 for identities in groups[..., 0])


def test_identity_sampler_equals_the_registered_sampler():
    table = SampleTable.from_images(("", label, None) for label in LABELS)
    expected = SAMPLERS.build({"name": "identity", "refill": True}, table, 12).epoch(np.random.default_rng([5, 0]))
    assert np.array_equal(list(build_identity_sampler(seed=5)), expected)


def test_identity_sampler_accepts_tensors_and_strings():
    expected = list(build_identity_sampler())
    for labels in (torch.tensor(LABELS), [f"person {label}" for label in LABELS]):
        assert list(IdentitySampler(labels, 12)) == expected


def test_cross_modal_batches_are_visible_then_infrared_with_equal_identities():
    batches = np.array(list(sampler := build_cross_modal_sampler()))
    assert len(batches) == len(sampler) > 1
    assert (MODALITIES[batches] == [0] * 6 + [1] * 6).all()
    groups = LABELS[batches].reshape(-1, 2, 3, 2)
    assert (groups == groups[:, :1, :, :1]).all()
    words = np.array(["visible", "infrared"])[MODALITIES]
    assert list(CrossModalSampler(LABELS, words, 12, 2)) == batches.tolist()


@BOTH_SAMPLERS
def test_each_iteration_is_a_new_epoch_that_set_epoch_reproduces(build_sampler):
    sampler = build_sampler()
    epochs = [list(sampler) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    assert list(build_sampler(seed=1)) != epochs[0]
    sampler.set_epoch(1)
    assert list(pickle.loads(pickle.dumps(sampler))) == epochs[1]
    assert [batch.tolist() for batch in DataLoader(range(len(LABELS)), batch_sampler=sampler)] == epochs[1]


@BOTH_SAMPLERS
@pytest.mark.parametrize("world_size", [2, 3, 20])
def test_ranks_take_equally_many_batches_of_one_plan(build_sampler, world_size):
    single, *shards = (build_sampler(), *(build_sampler(rank=r, world_size=world_size) for r in range(world_size)))
    for _ in range(2):
        plan = list(single)
        batches = [batch for step in zip(*shards, strict=True) for batch in step]
        assert len(batches) == world_size * len(shards[0]) > max(0, len(plan) - world_size)
        assert batches[: len(plan)] == plan[: len(batches)]


def test_process_group_that_starts_later_selects_the_shard(monkeypatch):
    sampler = build_identity_sampler()
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert list(sampler) == list(build_identity_sampler(rank=0, world_size=1))[1::2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: IdentitySampler(LABELS, 10), "Use batch_size=8, or change instances_per_identity"),
        (lambda: IdentitySampler(LABELS, 64), "needs 16 identities.*Use batch_size=40"),
        (lambda: IdentitySampler(LABELS, 8, 1), "at least 2, got 1"),
        (lambda: IdentitySampler(object(), 8), "dataset.identity_labels"),
        (lambda: IdentitySampler(LABELS, 8, rank=2, world_size=2), "rank < world_size"),
        (lambda: IdentitySampler(LABELS, 8, rank=1), "both rank and world_size"),
        (lambda: CrossModalSampler(LABELS, MODALITIES[1:], 16), "each of 103 images, got 102"),
        (lambda: CrossModalSampler(LABELS, MODALITIES + 1, 16), "0 or 1, got 2"),
        (lambda: CrossModalSampler(LABELS, 0 * MODALITIES, 16), "both visible and infrared"),
    ],
)
def test_invalid_argument_raises_error(call, message):
    with pytest.raises(ReidError, match=message):
        call()
