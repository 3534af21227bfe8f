"""Training images are excluded from tests, and cameras are recognized by their images."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from reidzoo import ReidError, build_dataset, build_model, calibrate, evaluate_model, save_pretrained, train
from reidzoo.core.image_hashes import ImageHashes
from reidzoo.core.samples import UNKNOWN, DatasetInfo
from reidzoo.datasets.cameras import mark_unknown_cameras
from reidzoo.datasets.leakage import add_training_table, exclude_training_identities, read_training_hashes
from reidzoo.training.state import TrainingState
from reidzoo.zoo.checkpoint import open_weights, save_weights


def write_image(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(list(str(path).encode())).integers(0, 255, (16, 8, 3), np.uint8)).save(path)


def write_crops(root, identities=range(8), **options):
    for identity in identities:
        for name in ("1/a.png", "1/b.png", "2/c.png", "2/d.png"):
            write_image(f"{root}/person{identity}/{name}")
    return {"name": "folder", "root": root, "camera": "folder", **options}


def write_market(root):
    for directory, identities, cameras in (
        ("bounding_box_train", range(1, 7), (1, 2)),
        ("query", range(7, 10), (1,)),
        ("bounding_box_test", range(7, 10), (2,)),
    ):
        for identity in identities:
            for camera in cameras:
                write_image(f"{root}/{directory}/{identity:04}_c{camera}s1_000001_00.jpg")
    return {"name": "market1501", "root": root}


@pytest.fixture
def train_one_step(tiny_run):
    def run(dataset, model="vit", **overrides):
        short_run = {"train.max_steps": 1, "train.batch_size": 8, "pictures": False}
        return train(tiny_run(model, dataset=dataset, **short_run | overrides))

    return run


def list_test_identities(dataset, checkpoint):
    dataset = exclude_training_identities(
        build_dataset(**dataset | {"test_share": 1}), read_training_hashes(Path(checkpoint))
    )
    return set(dataset.test.identity[dataset.protocols[0].trials[0].gallery])


def test_hashes_survive_fine_tuning_resuming_and_moving(train_one_step):
    first, second = write_crops("first"), write_crops("second")
    expected = set(build_dataset(**first).test.identity)
    train_one_step(first)
    Path("run/model.safetensors").rename("start.bin")
    train_one_step(second, weights="start.bin", output="tuned")
    Path("start.bin").unlink()
    train({"resume": "tuned", "train.max_steps": 2})
    Path("tuned/model.safetensors").rename("tuned.bin")
    for path in Path("first").rglob("*.png"):
        path.rename(path.with_stem(f"renamed_{path.stem}"))
    assert list_test_identities(first, "tuned.bin") == list_test_identities(second, "tuned.bin") == expected
    assert b"person" not in Path("tuned.bin").read_bytes()
    (calibration,) = calibrate("tuned.bin", build_dataset(**first, test_share=1), 0.5, store=False).values()
    assert calibration.identities == len(expected)


def test_save_pretrained_can_omit_hashes(train_one_step):
    crops = write_crops("crops")
    train_one_step(crops)
    for include, identity_count, sentence in ((True, 2, "salted 64-bit hash"), (False, 8, "holds no hashes")):
        directory = save_pretrained("run", str(include), include_training_hashes=include)
        assert len(list_test_identities(crops, directory / "model.safetensors")) == identity_count
        assert sentence in (directory / "README.md").read_text()


def test_path_lists_of_release_0_5_become_hashes(train_one_step):
    earlier, crops = write_crops("earlier"), write_crops("crops")
    train_one_step(crops)
    save_weights(replace(open_weights("run"), training_hashes=()), Path("run/model.safetensors"))
    paths = [str(Path("earlier/person3/1/a.png").absolute())]
    Path("run/seen_before.json").write_text(json.dumps({"format": 1, "images": paths}))
    checkpoint = save_pretrained("run", "published") / "model.safetensors"
    assert len(list_test_identities(crops, checkpoint)) == 2
    assert list_test_identities(earlier, checkpoint) == {f"person{index}" for index in range(8) if index != 3}


def test_hashes_have_no_false_positives_at_the_size_of_veri_wild():
    digests = np.random.default_rng(0).integers(1, 2**64, 277_797 + 138_517, np.uint64)
    hashes = ImageHashes.from_digests(digests[:277_797])
    assert np.flatnonzero(hashes.match_digests(digests[277_790:])).tolist() == list(range(7))
    assert len(hashes.hashes) < 3e6


def test_training_excludes_a_test_identity_with_a_copy_in_the_training_split(train_one_step):
    write_crops("data/train")
    dataset = write_crops("data/test", range(8, 12)) | {"root": "data"}
    shutil.copy("data/train/person0/1/a.png", "data/test/person8/1/copy.png")
    metrics = train_one_step(dataset)
    assert metrics.gallery_size == 3 * 4
    assert evaluate_model(weights="run", dataset=dataset, pictures=False).gallery_size == 3 * 4


def test_identities_in_both_splits_need_closed_set(train_one_step):
    write_crops("data/train")
    dataset = write_crops("data/test", range(3)) | {"root": "data"}
    with pytest.raises(ReidError, match=r"person0, .* dataset\.closed_set=true"):
        train_one_step(dataset)
    shutil.copy("data/train/person0/1/a.png", "data/test/person0/1/copy.png")
    assert train_one_step(dataset | {"closed_set": True}).gallery_size == 3 * 4
    assert json.loads(Path("run/metrics.json").read_text())["variant"].endswith("closed set, without 1 seen images")


def test_validation_needs_identities_new_to_the_starting_weights(train_one_step):
    crops = write_crops("crops")
    train_one_step(crops)
    with pytest.raises(ReidError, match=r"remove train\.validation"):
        train_one_step(crops, weights="run", output="tuned", **{"train.validation": 2})


def test_duplicates_between_official_splits_keep_the_official_protocol():
    node = write_market("market")
    shutil.copy("market/bounding_box_train/0001_c1s1_000001_00.jpg", "market/query/0007_c1s1_000001_00.jpg")
    dataset = build_dataset(**node)
    assert exclude_training_identities(dataset, add_training_table((), dataset.train)) is dataset
    leaked = exclude_training_identities(dataset, add_training_table((), dataset.test.take([1])))
    assert leaked.variant == "without 1 seen identities"


def test_holdout_is_rejected_by_identity_count_without_hashes(train_one_step):
    market = write_market("market")
    train_one_step(market | {"holdout": 2})
    weights = save_pretrained("run", "published", include_training_hashes=False)
    assert evaluate_model(weights=weights, dataset=market | {"holdout": 2}, pictures=False).queries == 4
    with pytest.raises(ReidError, match=r"that dataset\.holdout sets aside"):
        evaluate_model(weights=weights, dataset=market | {"holdout": 3})


def test_holdout_is_rejected_by_classifier_size_of_imported_weights(shared):
    from reidzoo.runtime.state_files import read_state_dict

    state = read_state_dict(shared / "data/osnet_x0_25_market1501.pth")
    torch.save({name: values[:6] if "classifier" in name else values for name, values in state.items()}, "six.pth")
    with pytest.raises(ReidError, match="it has 6 training identities"):
        evaluate_model(weights="six.pth", dataset=write_market("market") | {"holdout": 2})


def test_only_cameras_with_a_training_image_are_known():
    source_domain = build_dataset(**write_crops("source"))
    write_crops("mixed")
    shutil.copy(source_domain.train.source[0], "mixed/person0/1/copy.png")
    mixed = build_dataset("folder", "mixed", camera="folder", test_share=1)

    def get_camera_rows(dataset, trained_on, training_hashes):
        names, _ = mark_unknown_cameras(dataset, trained_on, training_hashes).test.index_cameras()
        return trained_on.find_camera_indices(dataset.name, names)

    assert get_camera_rows(source_domain, source_domain.info, add_training_table((), source_domain.train)) == [0, 1]
    assert get_camera_rows(mixed, source_domain.info, add_training_table((), source_domain.train)) == [0, UNKNOWN]
    market = build_dataset(**write_market("market"))
    assert get_camera_rows(market, DatasetInfo(None, 6, ("1", "2")), ()) == [0, 1]
    assert get_camera_rows(market, DatasetInfo(None, 751, ("1", "2")), ()) == [UNKNOWN, UNKNOWN]
    assert get_camera_rows(source_domain, DatasetInfo(None, 6, ("1", "2")), ()) == [UNKNOWN, UNKNOWN]


def test_fine_tuning_on_another_domain_starts_from_the_mean_camera_embedding(train_one_step):
    source_domain = write_crops("source")
    train_one_step(source_domain, "transreid")
    start = build_model(weights="run").backbone.cameras
    for dataset, expected in ((source_domain, start), (write_crops("target"), start.mean(0).expand_as(start))):
        output = f"{dataset['root']}_run"
        train_one_step(dataset, "transreid", weights="run", output=output, **{"optimizer.lr": 1e-12})
        model = build_model(weights=output)
        assert model.trained_on.cameras == ("1", "2")
        torch.testing.assert_close(model.backbone.cameras, expected)


def test_resume_rejects_changed_image_content(train_one_step):
    crops = write_crops("crops")
    train_one_step(crops)
    Image.new("RGB", (8, 16)).save(build_dataset(**crops).train.source[0])
    with pytest.raises(ReidError, match="training images or labels have changed"):
        train(resume="run")
    state_file = Path("run/state.safetensors")
    replace(TrainingState.read(state_file), content=None).save(state_file)  # as release 0.5.0 wrote it
    assert train(resume="run").queries == 4
