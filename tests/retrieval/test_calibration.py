import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reidzoo import Extractor, Gallery, ReidError, build_dataset, calibrate, search_gallery, train
from reidzoo.cli.main import main
from reidzoo.core.junk import Junk
from reidzoo.zoo.calibration_file import Calibration, write_calibrations
from reidzoo.zoo.checkpoint import save_model

DEMO = {"identities": 20, "shots": 2}
CALIBRATIONS = {"visible to visible": Calibration(0.5, [1], [0.5], [0.5])}


def test_gallery_calibration_overrides_its_run_and_survives_damage_to_it(extractor, crops):
    pytest.importorskip("faiss")
    write_calibrations(Path("run/model.safetensors"), extractor.fingerprint, CALIBRATIONS)
    gallery = Gallery(extractor)
    gallery.add(crops)
    gallery.calibrations.update(calibrate(extractor, "demo", 0.2, store=False, **DEMO))
    gallery.save("g")
    assert Gallery.open("g", extractor).threshold().rate == pytest.approx(0.2)
    Path("run/model.calibration.json").write_text("{}")
    assert Gallery.open("g", compile=False).threshold().rate == pytest.approx(0.2)


def test_gallery_threshold_survives_recalibration_and_deletion_of_its_run(extractor, run, crops):
    pytest.importorskip("faiss")
    write_calibrations(Path("run/model.safetensors"), extractor.fingerprint, CALIBRATIONS)
    gallery = Gallery(extractor)
    gallery.add(crops)
    gallery.save("g")
    calibrate(extractor, "demo", 0.9, identities=8, shots=2)
    assert Gallery(extractor).calibrations != gallery.calibrations
    for _ in range(2):
        assert Gallery.open("g", extractor).threshold() == Gallery.open("g", compile=False).threshold() == (0.5, 0.5)
        shutil.rmtree(run, ignore_errors=True)


def write_noise_images(directory, count, seed):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(np.random.default_rng(seed).integers(256, size=(count, 4, 2, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"{directory}/{index}.bmp")


def test_copies_of_a_query_are_neither_true_matches_nor_impostors(extractor):
    for identity in range(6):
        write_noise_images(f"data/{identity}", 1, seed=identity)
        shutil.copy(f"data/{identity}/0.bmp", f"data/{identity}/copy.bmp")
    shutil.copytree("data/0", "data/mislabeled")
    (result,) = calibrate(extractor, "folder", 0.5, root="data", test_share=1, store=False).values()
    assert result.true_match_rate is None
    assert max(result.scores) < 0.9999


def test_gallery_excludes_training_identities_after_its_run_is_deleted(tiny_run):
    for identity in range(8):
        write_noise_images(f"data/{identity}", 3, seed=identity)
    dataset = {"name": "folder", "root": "data", "test_share": 0.5}
    train(tiny_run("bot", dataset=dataset, **{"train.epochs": 1, "train.batch_size": 8}))
    Gallery("run", compile=False).save("g")
    shutil.rmtree("run")
    (result,) = calibrate(
        Gallery.open("g", compile=False).extractor, "folder", 0.5, root="data", test_share=1, store=False
    ).values()
    assert result.identities == 4


def test_true_match_rate_is_averaged_over_identities(extractor):
    """Only the frequent identity's images resemble each other."""
    for identity in range(19):
        write_noise_images(f"data/{identity}", 2, seed=identity)
    Path("data/frequent").mkdir()
    for index in range(60):
        Image.new("RGB", (2 + index, 4), "red").save(f"data/frequent/{index}.bmp")
    (result,) = calibrate(extractor, "folder", 0.01, root="data", test_share=1, store=False).values()
    assert result.true_match_rate == pytest.approx(0.1, abs=0.051)


def test_threshold_is_a_quantile_of_the_best_impostor_scores(extractor):
    dataset = build_dataset("demo", **DEMO)
    test, rows = dataset.test, dataset.protocols[0].trials[0].gallery
    features = extractor(test.source)
    scores = np.where(test.identity[:, None] == test.identity[rows], -1, features @ features[rows].T)
    (calibration,) = calibrate(extractor, dataset, 0.2, images_each=99, store=False).values()
    threshold = calibration.threshold(round((scores > -1).sum(1).mean())).score
    assert (scores.max(1) > threshold + 1e-5).mean() == pytest.approx(0.19, abs=0.03)


def test_search_applies_the_threshold_stored_beside_the_checkpoint(gallery, extractor, crops):
    gallery.add(crops)
    gallery.save("g")
    calibrate(extractor, "demo", 0.05, **DEMO)
    assert Path("run/model.calibration.visible_to_visible.png").is_file()
    assert Gallery.open("g", compile=False).threshold() is None
    opened = Gallery.open("g", extractor)
    min_score, nearest = opened.threshold().score, opened.search(crops[0], 12, threshold=None)
    assert opened.search(crops[0], 12) == [match for match in nearest if match.score > min_score] != nearest
    with pytest.raises(ReidError, match="no threshold for infrared"):
        opened.search(crops[0], modality="infrared")
    for threshold in (np.nan, "high", False):
        with pytest.raises(ReidError, match=f"got {threshold}"):
            opened.search(crops[0], threshold=threshold)


def test_calibration_of_replaced_weights_is_ignored(extractor, run, made, caplog):
    pytest.importorskip("faiss")
    write_calibrations(Path(run, "model.safetensors"), extractor.fingerprint, CALIBRATIONS)
    assert Gallery(run, compile=False).calibrations == CALIBRATIONS
    save_model(made(), "run/model.safetensors")
    assert Gallery(run, compile=False).calibrations == {}
    assert "computed for other weights" in caplog.text


def test_calibrate_command_stores_the_threshold_in_a_gallery(gallery, crops, capsys):
    gallery.add(crops)
    gallery.save("g")
    dataset = ["dataset=demo", "dataset.identities=20", "dataset.shots=2"]
    assert main(["calibrate", "gallery=g", *dataset, "rate=0.05", "compile=false"]) == 0
    (calibration,) = Gallery.open("g", gallery.extractor).calibrations.values()
    output = capsys.readouterr().out
    assert f"{calibration.true_match_rate:.0%} of known identities" in output
    assert f"100,000  {calibration.threshold(100_000).score:>9.3f}" in output
    assert "* Above rate=0.05" in output
    assert not Path("run/model.calibration.json").exists()
    assert main(["index", "gallery=g", f"remove={crops[0]}", "compile=false"]) == 0
    assert search_gallery("g", crops[0], compile=False) == []


@pytest.mark.parametrize(
    ("name", "task", "search_types"),
    [("deen", "infrared", {"infrared to visible", "visible to infrared"}), ("gna_rnn", "text", {"text to visible"})],
)
def test_each_search_type_is_calibrated(name, task, search_types, made):
    assert (
        set(calibrate(Extractor(made(name), compile=False), "demo", 0.2, task=task, identities=8, shots=2))
        == search_types
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": "demo", "rate": 5}, "between 0 and 1.*got 5"),
        ({"dataset": "demo", "images_each": 0}, "at least 1, got 0"),
        ({}, "dataset= is required"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(ReidError, match=message):
        calibrate("run", **arguments)


def test_named_dataset_follows_the_model_task(made):
    assert list(calibrate(made("dual_path"), "demo", compile=False, identities=8, shots=2)) == ["text to visible"]
    with pytest.raises(ReidError, match="only scores sentences"):
        calibrate(made("gna_rnn"), "demo", compile=False, identities=8, shots=2, task="person")


def test_junk_matches_do_not_count_as_true_matches(extractor):
    dataset = build_dataset("demo", **DEMO)
    all_junk = replace(dataset.protocols[0], junk=Junk(hidden_cameras=tuple(product(range(1, 7), repeat=2))))
    rates = [
        calibrate(extractor, replace(dataset, protocols=[protocol]), 0.9, store=False)[
            "visible to visible"
        ].true_match_rate
        for protocol in (dataset.protocols[0], all_junk)
    ]
    assert rates[0] > 0
    assert rates[1] is None


def test_gallery_of_two_modalities_needs_a_threshold_for_each(gallery, crops):
    gallery.add(crops[:6])
    gallery.calibrations["infrared to visible"] = Calibration(0.1, [1], [0.3], [0.1])
    assert gallery.floor("auto", "infrared") == 0.3
    gallery.add(crops[6:], modality="infrared")
    with pytest.raises(ReidError, match="infrared to infrared"):
        gallery.search(crops[0], modality="infrared")
    gallery.calibrations["infrared to infrared"] = Calibration(0.1, [1], [0.8], [0.1])
    assert gallery.floor("auto", "infrared") == 0.8
