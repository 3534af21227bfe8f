"""A plugin author's mistakes raise errors that name the component."""

import pytest
import torch
from torch.utils.data import DataLoader

from reidzoo import IdentitySampler, ImageDataset, ReidError, build_dataset, evaluate_model, train
from reidzoo.core.registry import AUGMENTATIONS
from reidzoo.core.term import LossTerm
from reidzoo.loading.samplers import IdentityTableSampler
from reidzoo.losses.triplet import TripletTerm
from reidzoo.models.bot import BagOfTricks


@pytest.mark.parametrize(
    ("owner", "method", "replacement", "message"),
    [
        (BagOfTricks, "encode", lambda self, batch: batch.images.mean((2, 3)), "BagOfTricks must return a dict"),
        (TripletTerm, "forward", lambda self, outputs, batch: torch.ones(3), r"'triplet' must .* got shape \[3\]"),
        (
            TripletTerm,
            "forward",
            lambda self, outputs, batch: LossTerm.heads(self, {self.input: torch.ones(16, self.width // 2)}).sum(),
            "its OutputShape declares",
        ),
    ],
)
def test_wrong_return_value_names_the_component(owner, method, replacement, message, tiny_run, monkeypatch):
    monkeypatch.setattr(owner, method, replacement)
    with pytest.raises(ReidError, match=message):
        train(tiny_run("bot"))


def test_augmentation_must_return_a_batch(tiny_run, monkeypatch):
    options_class = AUGMENTATIONS.get_options_class("flip")
    monkeypatch.setitem(AUGMENTATIONS._entries, "flip", (lambda *_: lambda batch: batch.images, options_class))
    with pytest.raises(ReidError, match="must return a Batch, got a Tensor"):
        train(tiny_run("bot"))


def test_sampler_may_yield_its_batches(tiny_run, monkeypatch):
    expected = train(tiny_run("bot", output="list")).mAP
    list_batches = IdentityTableSampler.epoch
    monkeypatch.setattr(IdentityTableSampler, "epoch", lambda self, random: iter(list_batches(self, random)))
    assert train(tiny_run("bot", output="iterator")).mAP == expected


def test_object_in_place_of_a_setting_is_rejected():
    with pytest.raises(ReidError, match="weights= takes a name or a path, got a Linear object"):
        evaluate_model(weights=torch.nn.Linear(1, 1), dataset="demo")


def test_data_loader_mistakes_name_the_fix():
    dataset = ImageDataset(build_dataset("demo", identities=8, shots=2).train, image_size=(32, 16))
    with pytest.raises(ReidError, match=r"dataset\.identity_labels"):
        IdentitySampler(dataset, batch_size=8)
    with pytest.raises(ReidError, match="batch_sampler="):
        next(iter(DataLoader(dataset, sampler=IdentitySampler(dataset.identity_labels, batch_size=8))))
