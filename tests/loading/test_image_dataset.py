"""`ImageDataset` with torch's `DataLoader` and a model."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate

from reidzoo import IdentitySampler, ImageDataset, Normalize, RandomCrop, ReidError, build_dataset, build_model
from reidzoo.core.batch import Batch
from reidzoo.core.samples import DatasetInfo, Modality, SampleTable

SIZE = (64, 32)
IGNORE_WORKER_WARNINGS = pytest.mark.filterwarnings("ignore:.*(multi-threaded|worker processes)")


@pytest.fixture(scope="module")
def demo():
    return build_dataset("demo", identities=8, shots=2)


def test_model_normalizes_items_with_its_mean_and_std(demo, tiny_model):
    mean, std = torch.tensor([[0.2, 0.5, 0.7], [0.1, 0.5, 0.9]])
    model = build_model("transreid", dataset=demo.info, mean=mean.tolist(), std=std.tolist(), **tiny_model("transreid"))
    batch = next(iter(DataLoader(ImageDataset(demo.train, image_size=SIZE), batch_size=6)))
    pixels = [
        np.array(Image.open(path).resize(SIZE[::-1], Image.Resampling.BILINEAR)) for path in demo.train.source[:6]
    ]
    images = ((torch.tensor(np.stack(pixels)) / 255 - mean) / std).permute(0, 3, 1, 2)
    cameras = torch.tensor([demo.info.cameras.index(str(camera)) for camera in demo.train.camera[:6]])
    expected = model(Batch(images, None, None, cameras, None))["embedding"]
    assert_close(model(batch["image"], camera=batch["camera"])["embedding"], expected)
    assert_close(ImageDataset(demo.train, SIZE, Normalize(mean.tolist(), std.tolist()))[0]["image"], images[0])


def test_subset_keeps_the_training_camera_indices_and_renumbers_identities(demo):
    table = demo.test.take(np.flatnonzero(demo.test.camera == demo.test.camera.max()))
    dataset = ImageDataset(table, SIZE)
    assert set(dataset.camera_labels) == {len(demo.info.cameras) - 1} != {0}
    assert set(dataset.identity_labels) == set(range(dataset.identity_count))
    assert np.array_equal(np.unique(table.identity)[dataset.identity_labels], table.identity)


def test_model_argument_sets_resizing_and_cameras(demo, tiny_model):
    last_camera = demo.info.cameras[-1]
    for name, expected_index in (("demo", 0), ("other", -1)):
        model = build_model("transreid", dataset=DatasetInfo(name, 4, (last_camera,)), **tiny_model("transreid"))
        dataset = ImageDataset(demo.train, model=model)
        assert np.array_equal(
            dataset.camera_labels, np.where(demo.train.camera.astype(str) == last_camera, expected_index, -1)
        )
    expected = Image.open(demo.train.source[0]).resize(SIZE[::-1], Image.Resampling.BICUBIC)
    assert np.array_equal(dataset[0]["image"].permute(1, 2, 0), expected)


def test_table_without_cameras_skips_captions_and_keeps_modalities(crops):
    table = SampleTable(
        np.array([crops[0], "a red coat", crops[1]]), np.array(["b", "b", "a"]), None, np.array([0, Modality.TEXT, 1])
    )
    batch = default_collate(list(ImageDataset(table, SIZE)))
    assert [batch[key].tolist() for key in ("identity", "camera", "modality")] == [[1, 0], [-1, -1], [0, 1]]


@IGNORE_WORKER_WARNINGS
def test_pickled_dataset_in_a_worker_yields_each_epoch_of_the_sampler(demo):
    dataset = pickle.loads(pickle.dumps(ImageDataset(demo.train, SIZE, RandomCrop(2))))
    sampler, reference = (IdentitySampler(dataset.identity_labels, 16) for _ in range(2))
    loader = DataLoader(dataset, batch_sampler=sampler, num_workers=1, multiprocessing_context="fork")
    for _ in range(2):
        assert [batch["identity"].tolist() for batch in loader] == dataset.identity_labels[list(reference)].tolist()


@IGNORE_WORKER_WARNINGS
def test_unreadable_file_in_a_worker_raises_error_with_its_path():
    Path("broken.jpg").write_text("text")
    dataset = ImageDataset(SampleTable.from_images([("broken.jpg", 0, None)]), SIZE)
    with pytest.raises(ReidError, match=r"cannot read broken\.jpg: it is not an image"):
        list(DataLoader(dataset, num_workers=1, multiprocessing_context="fork"))


def test_invalid_argument_raises_error(demo):
    with pytest.raises(ReidError, match=r"build_dataset\(NAME\)\.train, got Dataset"):
        ImageDataset(demo, SIZE)
    with pytest.raises(ReidError, match=r"\(height, width\).*got 128"):
        ImageDataset(demo.train, 128)
    with pytest.raises(ReidError, match="Did you mean 'bicubic'"):
        ImageDataset(demo.train, SIZE, interpolation="cubic")
