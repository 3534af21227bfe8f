import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from reidzoo import ReidError, train
from reidzoo.training import collapse
from reidzoo.training.collapse import CollapseDetector, compute_spread


def test_spread_is_one_minus_mean_cosine():
    features = torch.randn(9, 5) + 1
    assert compute_spread(features) == pytest.approx(1 - cosine_similarity(features[:, None], features, 2).mean())


@pytest.mark.parametrize(
    ("initial_scale", "scale", "identity_loss", "epoch_length", "expected_step"),
    [
        (1, 0.01, 6.5, 50, 500),
        (1, 0.01, 6.5, 200, 1000),
        (1, 0.01, 5.0, 50, None),  # learning behind a BNNeck
        (1, 1, 6.5, 50, None),  # a slow warm-up
        (0.01, 0.01, 6.5, 50, None),  # resumed with a small spread
    ],
)
def test_detection_step(initial_scale, scale, identity_loss, epoch_length, expected_step):
    detector, losses = CollapseDetector(epoch_length), np.tile([identity_loss, 0.7], (20, 1))
    detector.record_start(1 + initial_scale * torch.randn(64, 32), torch.tensor([6.6, 16.0]))
    steps = (step for step in range(20, 2000, 20) if detector.has_collapsed(1 + scale * torch.randn(64, 32), losses))
    assert next(steps, None) == expected_step


def test_loss_dips_at_the_end_of_each_epoch_do_not_hide_a_collapse():
    detector = CollapseDetector(100)
    detector.record_start(1 + torch.randn(64, 32), torch.tensor([6.6]))
    losses = [6.5, 6.5, 6.5, 6.5, 5.0] * 5
    results = [detector.has_collapsed(1 + 0.01 * torch.randn(64, 32), np.full((20, 1), loss)) for loss in losses]
    assert results == [False] * 24 + [True]


def test_collapsed_run_stops_with_hint(tiny_run, monkeypatch):
    monkeypatch.setattr(collapse, "MIN_STEP_COUNT", 0)
    settings = tiny_run("vit", **{"train.epochs": 40, "train.checkpoint_every": 40, "optimizer.lr_factors.losses": 0})
    with pytest.raises(ReidError, match=r"collapsed to one point.*'id' has not fallen.*optimizer\.lr"):
        train(settings | {"optimizer.lr": 0.02})
    assert train(settings | {"optimizer.lr": 1e-6, "output": "healthy", "train.max_steps": 40}).mAP > 0
