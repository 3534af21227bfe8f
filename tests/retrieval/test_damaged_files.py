import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from reidzoo import Gallery, ReidError
from reidzoo.runtime.checksums import compute_array_checksum, read_npz
from reidzoo.runtime.tensor_files import read_arrays, write_tensors
from reidzoo.zoo.calibration_file import Calibration, get_calibration_path, read_calibrations, write_calibrations
from reidzoo.zoo.checkpoint import ModelFingerprint

CALIBRATIONS = {"visible to visible": Calibration(0.01, [1.0, 100.0], [0.5, 0.7], [0.01, 0.01])}


def count_undetected_changes(path, read_content):
    """Flip one bit of each byte in turn, and count the reads that return other content without an error."""
    original, expected, count = path.read_bytes(), repr(read_content()), 0
    for index in range(len(original)):
        path.write_bytes(original[:index] + bytes([original[index] ^ 1 << index % 3]) + original[index + 1 :])
        try:
            count += repr(read_content()) != expected
        except (ValueError, OSError, KeyError):
            continue
    return count


@pytest.mark.parametrize("memory_map", [False, True])
def test_tensor_file_detects_damage_to_any_byte(memory_map):
    arrays = {"weight": np.arange(6, dtype=np.float32).reshape(2, 3), "step": np.array(7), "mask": np.ones(3, bool)}
    write_tensors(path := Path("file"), arrays, 1, {"mean": [0.485, 0.456]})

    def read_content():
        stored, description = read_arrays(path, 1, memory_map=memory_map)
        return stored, description["mean"]

    assert repr(read_content()) == repr((dict(sorted(arrays.items())), [0.485, 0.456]))
    assert count_undetected_changes(path, read_content) == 0


def test_calibration_file_detects_damage_to_any_byte():
    checkpoint, fingerprint = Path("model.safetensors"), ModelFingerprint("0123", {"name": "bot"})
    write_calibrations(checkpoint, fingerprint, CALIBRATIONS)
    assert read_calibrations(checkpoint, fingerprint) == CALIBRATIONS
    assert (
        count_undetected_changes(get_calibration_path(checkpoint), lambda: read_calibrations(checkpoint, fingerprint))
        == 0
    )


def test_npz_with_a_damaged_array_header_is_rejected():
    np.savez(path := Path("file.npz"), paths=np.array([f"{index:030}" for index in range(500)]))
    path.write_bytes(path.read_bytes().replace(b"<U30", b"<U20"))
    assert np.load(path)["paths"][1] != f"{1:030}"  # NumPy does not notice
    with pytest.raises(ValueError, match="checksum of paths"):
        read_npz(path)


def test_array_checksum_detects_zeroed_and_exchanged_blocks():
    values = np.repeat(np.float32([1, 2, 4]), 4092)
    variants = values, values[::-1].copy(), values * (values != 2)
    assert len(set(map(compute_array_checksum, variants))) == 3


def save_random_rows(gallery, path, count, seed=0):
    rows = np.random.default_rng(seed).standard_normal((count, gallery.extractor.embedding_dim), np.float32)
    gallery.add_features(rows, range(count), gallery.extractor)
    gallery.save(path)
    return rows


@pytest.mark.parametrize("is_approximate", [False, True])
def test_read_only_gallery_matches_a_loaded_one_and_detects_a_damaged_row(is_approximate, gallery):
    rows, extractor = save_random_rows(gallery, "g", 300), gallery.extractor
    if is_approximate:
        gallery.approximate()
        gallery.save("g")
    actual = Gallery.open("g", extractor, read_only=True).search_features(rows[297:], extractor)
    for matches, expected in zip(actual, gallery.search_features(rows[297:], extractor), strict=True):
        assert matches == [(path, pytest.approx(score, abs=1e-5)) for path, score in expected]

    stored_row = load_file("g")["rows.embedding"][299].tobytes()
    Path("g").write_bytes(Path("g").read_bytes().replace(stored_row, bytes(len(stored_row))))
    with pytest.raises(ReidError, match="damaged"):
        Gallery.open("g", extractor)
    damaged = Gallery.open("g", extractor, read_only=True)
    with pytest.raises(ReidError, match="damaged"):
        damaged.search_features(rows[299], extractor)
    with pytest.raises(ReidError, match="damaged"):
        pickle.dumps(damaged)
    with pytest.raises(ReidError, match="read_only"):
        damaged.save("copy")


def test_overwriting_a_gallery_file_never_mixes_two_galleries(gallery, made, crops):
    rows = save_random_rows(gallery, "g", 300)
    save_random_rows(Gallery(made(), compile=False), "other", 5, seed=1)
    loaded, mapped = (Gallery.open("g", read_only=flag, compile=False, precision="fp32") for flag in (False, True))
    shutil.copyfile("other", "g")
    assert loaded.search_features(rows[299], gallery.extractor) == gallery.search_features(rows[299], gallery.extractor)
    assert loaded.search(crops[0]) == gallery.search(crops[0])
    with pytest.raises(ReidError, match="overwritten"):
        mapped.search(crops[0])


@pytest.mark.parametrize("names", [[], ["one,"], ['a",\n"b', "", "caf\u00e9\\", "bad \udc80 byte"]])
def test_read_only_gallery_has_the_stored_names(names, gallery):
    gallery.add_features(np.ones((len(names), gallery.extractor.embedding_dim)), names, gallery.extractor)
    gallery.save("g")
    assert list(Gallery.open("g", gallery.extractor, read_only=True).names) == names


def test_read_only_gallery_survives_an_atomic_replacement(gallery):
    rows = save_random_rows(gallery, "g", 300)
    mapped = Gallery.open("g", gallery.extractor, read_only=True)
    save_random_rows(gallery, "g", 300, seed=1)
    assert mapped.search_features(rows[7], gallery.extractor, top=1) == [[("7", pytest.approx(1, abs=1e-5))]]


@pytest.mark.parametrize("read_only", [False, True])
def test_gallery_in_the_layout_of_0_5_0_opens_with_its_run_threshold(read_only, gallery, crops):
    gallery.add(crops)
    gallery.save("g")
    with safe_open("g", "np") as file:
        description = json.loads(file.metadata()["reidzoo"])
    del description["checksum"], description["tensor_checksums"], description["gallery"]["has_all_calibrations"]
    arrays = {name: array for name, array in load_file("g").items() if name not in ("row_checksums", "rows.digest")}
    arrays["names"] = np.frombuffer(json.dumps(crops).encode(), np.uint8)
    save_file(arrays, "g", {"reidzoo": json.dumps(description)})
    write_calibrations(Path("run/model.safetensors"), gallery.extractor.fingerprint, CALIBRATIONS)
    opened = Gallery.open("g", read_only=read_only, compile=False, precision="fp32")
    assert opened.calibrations == CALIBRATIONS
    assert opened.search(crops[0], threshold=None) == gallery.search(crops[0])
