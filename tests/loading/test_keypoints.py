"""Keypoints: their files, and how augmentations move them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from reidzoo import ReidError, build_dataset
from reidzoo.cli.main import main
from reidzoo.core.batch import Batch
from reidzoo.core.pose import flip_keypoints
from reidzoo.core.registry import AUGMENTATIONS
from reidzoo.models.pose_maps import render_confidence_maps


def test_flip_swaps_left_and_right_and_is_an_involution():
    points = torch.rand(2, 14, 3)
    order = [3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8, 12, 13]
    assert_close(
        render_confidence_maps(flip_keypoints(points), (96, 32)),
        render_confidence_maps(points, (96, 32))[:, order].flip(3),
    )
    assert_close(flip_keypoints(flip_keypoints(points)), points)


@pytest.mark.parametrize("node", [{"name": "flip"}, {"name": "crop", "padding": 5}, {"name": "zoom"}])
def test_keypoints_move_with_their_image(node, device):
    images = torch.zeros(12, 3, 64, 32, device=device)
    images[:, :, 19:22, 9:12] = 1
    points = torch.tensor([10.5 / 32, 20.5 / 64, 1], device=device).expand(15, 14, 3)  # the last three are captions'
    batch = AUGMENTATIONS.build(node, None)(replace(Batch.from_images(images), extras={"keypoints14": points}))
    weights = batch.images[:, 0] / batch.images[:, 0].sum((1, 2), keepdim=True)
    centroids = [
        weights.sum(axis) @ (torch.arange(size, device=device) + 0.5) / size for axis, size in ((1, 32), (2, 64))
    ]
    assert_close(batch.extras["keypoints14"][:12, 13, :2], torch.stack(centroids, dim=1), atol=3e-3, rtol=0)
    assert centroids[0].std() > 0


def test_demo_keypoints_lie_on_the_figures():
    """An identity has one shoe color, so the pixel below its ankle is similar in all of its images."""
    train = build_dataset("demo", task="text", identities=8, shots=2).train
    rows = train.find_rows(0)

    def compute_color_std(points):
        pixels = [
            Image.open(path).getpixel((min(63, int(64 * x)), min(127, int(128 * y) + 1)))
            for path, (x, y, _) in zip(train.source[rows], points, strict=True)
        ]
        return np.reshape(pixels, (8, -1, 3)).std(1).mean()

    ankles = train.extras["keypoints14"][rows, 8]
    assert compute_color_std(ankles) < 0.75 * compute_color_std(np.roll(ankles, 1, axis=0))


@pytest.fixture
def custom_table():
    for name in "abc":
        Image.new("RGB", (20, 50)).save(f"{name}.png")
    Path("table.csv").write_text("path,identity,split,caption\na.png,1,train,x\nb.png,2,train,y\nc.png,3,test,z")
    return {"name": "table", "root": "table.csv", "task": "text", "keypoints": "poses.npz"}


def test_keypoints_file_accepts_14_points_17_points_or_heatmaps(custom_table):
    def read_keypoints(**arrays):
        np.savez("poses.npz", paths=["c.png", ".\\a.png", str(Path("b.png").absolute())], **arrays)
        return build_dataset(**custom_table).test.extras["keypoints14"][0]

    points = np.random.default_rng(0).random((3, 17, 3), np.float32)
    assert np.array_equal(read_keypoints(keypoints=points[:, :14]), points[0, :14])
    actual, coco = read_keypoints(keypoints=points), points[0]
    assert np.array_equal(actual[[0, 3, 8]], coco[[6, 5, 16]])  # the right and left shoulders, and the right ankle
    assert actual[13, :2] == pytest.approx((coco[5, :2] + coco[6, :2]) / 2)
    assert actual[12, :2] == pytest.approx(1.6 * coco[0, :2] - 0.6 * actual[13, :2], abs=1e-6)
    heatmaps = render_confidence_maps(torch.tensor(points[:, :14]), (192, 64)).numpy()
    assert read_keypoints(heatmaps=heatmaps) == pytest.approx(points[0, :14], abs=0.02)
    with pytest.raises(ReidError, match="pixels"):
        read_keypoints(keypoints=points * [64, 128, 1])
    np.savez("poses.npz", paths=["a.png"], keypoints=points[:1])
    with pytest.raises(ReidError, match=r"no keypoints for .*b\.png"):
        build_dataset(**custom_table)


def test_keypoints_command_writes_a_file_that_a_dataset_reads(custom_table, capsys):
    """The detector's weights are random, so this checks only the file's format."""
    command = "keypoints dataset=table dataset.root=table.csv output=poses.npz weights=".split()  # noqa: SIM905
    assert main([*command[:-1], "weights=absent.pth"]) == 2
    assert main([*command[:-1], "weights=random"]) == 0
    dataset = build_dataset(**custom_table)
    assert "random weights" in dataset.pose_source
    limbs = dataset.train.extras["keypoints14"][dataset.train.find_rows(0), :12]
    assert limbs.any()
    assert ((limbs >= 0) & (limbs <= 1)).all()
    assert main([*command[:-1], "weights=random"]) == 2
    assert "already exists" in capsys.readouterr().err
