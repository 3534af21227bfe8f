import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from reidzoo import Extractor, Gallery, ReidError, build_model
from reidzoo.retrieval import nearest
from reidzoo.runtime.tensor_files import write_tensors

pytest.importorskip("faiss")
EAGER_FP32 = {"compile": False, "precision": "fp32"}


def test_exact_search_equals_sorting_by_cosine(run, crops, device):
    gallery = Gallery(run, device=device, **EAGER_FP32)
    gallery.add(crops[:5])
    for path in crops[5:]:
        gallery.add(path)
    cosines = gallery.extractor(crops) @ gallery.extractor(crops[2])[0]
    paths, scores = zip(*gallery.search(crops[2], top=50), strict=True)
    assert list(paths) == [crops[index] for index in np.argsort(-cosines)]
    assert scores == pytest.approx(np.sort(cosines)[::-1], abs=1e-3)


def test_random_changes_keep_names_aligned_with_features(gallery, extractor, make_features):
    rng, expected = np.random.default_rng(0), {}
    for step in range(40):
        names = [str(name) for name in rng.choice(30, 4, replace=False)]
        if step % 4 == 3:
            gallery.remove([name for name in names if expected.pop(name, None) is not None])
        else:
            features = make_features(4, extractor.embedding_dim, step)
            expected |= dict(zip(names, features, strict=True))
            gallery.add_features(features, names, extractor)
        if step % 15 == 14:
            gallery.save("g")
            gallery = Gallery.open("g", extractor)
        results = gallery.search_features(list(expected.values()), extractor, top=1)
        assert [match.path for (match,) in results] == list(expected)
        assert len(gallery) == len(expected)


def test_failed_change_leaves_the_gallery_unchanged(gallery, extractor, crops):
    gallery.add(crops[:3])
    pixels, dim = np.zeros((9, 9, 3), np.uint8), extractor.embedding_dim
    for message, change in [
        ("absent.jpg", lambda: gallery.add([crops[0], "absent.jpg"])),
        ("more images than", lambda: gallery.add(crops[3:5], ["one name"])),
        ("1 of them unique", lambda: gallery.add(crops[3:5], ["twice", "twice"])),
        ("names is required", lambda: gallery.add(pixels)),
        ("height or width of 0", lambda: gallery.add([pixels[:, 9:]], ["empty slice"])),
        ("all zeros", lambda: gallery.add_features(np.zeros(dim), "x", extractor)),
        ("NaN", lambda: gallery.add_features(np.full(dim, np.nan), "x", extractor)),
        ("must have shape", lambda: gallery.add_features(np.ones(dim + 1), "x", extractor)),
        ("no row named", lambda: gallery.remove([crops[0], "absent.jpg"])),
        ("recall must be", lambda: gallery.approximate(95)),
    ]:
        with pytest.raises(ReidError, match=message):
            change()
        assert list(gallery.names) == crops[:3]


def test_extractor_options_are_rejected_with_an_existing_extractor(gallery, extractor):
    gallery.save("g")
    with pytest.raises(ReidError, match="precision cannot be applied to an existing Extractor"):
        Gallery(extractor, precision="bf16")
    with pytest.raises(ReidError, match="device, compile cannot be applied"):
        Gallery.open("g", extractor, device="cpu", compile=False)


def test_gallery_opens_without_its_run(gallery, run, crops):
    gallery.add(crops)
    gallery.save("g")
    assert len(Gallery.open("g", run)) == 12
    Path("run/model.safetensors").unlink()
    assert Gallery.open("g", **EAGER_FP32).search(crops[0]) == gallery.search(crops[0])


def test_other_weights_or_image_size_are_rejected(gallery, run, made, crops):
    gallery.save("g")
    for model in (made(), build_model(weights=run, image_size=[96, 32])):
        other, digest = Extractor(model, **EAGER_FP32), gallery.extractor.fingerprint.digest[:8]
        with pytest.raises(ReidError, match=digest):
            Gallery.open("g", other)
        with pytest.raises(ReidError, match=digest):
            gallery.add_features(other(crops[0]), "x", other)
        with pytest.raises(ReidError, match=digest):
            gallery.search_features(other(crops[0]), other)


def test_save_replaces_only_the_file_version_that_it_read(gallery, extractor, crops):
    gallery.save("g")
    second = Gallery.open("g", extractor)
    second.add(crops)
    Path("g").chmod(0o600)
    second.save("g")
    assert Path("g").stat().st_mode & 0o777 == 0o600
    with pytest.raises(ReidError, match="changed by another"):
        gallery.save("g")
    with pytest.raises(ReidError, match="already exists"):
        gallery.save("run/model.safetensors")
    assert len(Gallery.open("g", extractor)) == 12
    gallery.save("g", overwrite=True)
    assert len(Gallery.open("g", extractor)) == 0


def test_open_rejects_truncated_newer_and_foreign_files(gallery):
    gallery.save("g")
    Path("truncated").write_bytes(Path("g").read_bytes()[:-100])
    write_tensors(Path("newer"), {}, 2, {})
    for path, message in {"truncated": "damaged", "newer": "Upgrade", "run/model.safetensors": "not a gallery"}.items():
        with pytest.raises(ReidError, match=message):
            Gallery.open(path)


def test_missing_faiss_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    nearest._import_faiss_once.cache_clear()
    with pytest.raises(ReidError, match=r"pip install '\.\[cpu\]'"):
        Gallery("run")


def test_reported_recall_matches_the_recall_of_new_queries(made, make_features):
    extractor = Extractor(made("resnet50_lml", width=256), **EAGER_FP32)
    gallery, features, queries = Gallery(extractor), make_features(20000, 256), make_features(200, 256, seed=1)
    gallery.add_features(features[:2000], range(2000), extractor)
    gallery.approximate()
    gallery.add_features(features[2000:], range(2000, 20000), extractor)
    gallery.save("g")
    gallery = Gallery.open("g", extractor)
    cosines, results = queries @ features.T, gallery.search_features(queries, extractor)
    actual = np.array([[int(match.path) for match in matches] for matches in results])
    recall = np.mean(list(map(np.isin, np.argpartition(-cosines, 10)[:, :10], actual)))
    assert recall >= 0.95
    assert gallery.recall == pytest.approx(recall, abs=0.02)
    assert [match.score for match in results[0]] == pytest.approx(cosines[0, actual[0]], abs=1e-5)


@pytest.mark.parametrize("name", ["gna_rnn", "galm", "dual_path"])
def test_text_search_returns_the_model_scores(name, made, crops, device):
    model, sentence = made(name, **{"pose": "template"} if name == "galm" else {}), "a red shirt and blue trousers"
    gallery = Gallery(model, device=device, **EAGER_FP32)
    gallery.add(crops)
    gallery.save("g")
    pixels = np.stack([Image.open(path).resize((32, 64), Image.Resampling.BILINEAR) for path in crops])
    with torch.no_grad():
        images = model(model.preprocessing.normalize(torch.tensor(pixels).permute(0, 3, 1, 2) / 255))
        text = model(sentence)
        if model.scorer:
            expected = model.scorer(text, images)[0]
        else:
            expected = torch.cosine_similarity(text["embedding"], images["embedding"])
    scores = dict(Gallery.open("g", device=device, **EAGER_FP32).search(text=sentence, top=12))
    assert [scores[path] for path in crops] == pytest.approx(expected.tolist(), abs=1e-4 if device == "cpu" else 1e-2)
    assert list(scores.values()) == sorted(scores.values(), reverse=True)


def test_pose_model_detects_keypoints_when_images_are_added(made, crops):
    gallery = Gallery(made("galm"), keypoints="random")
    gallery.add(crops[0])
    assert [match.path for match in gallery.search(text="a red shirt")] == crops[:1]


def test_save_stores_the_weights_that_computed_the_features(made, crops):
    gallery = Gallery(model := made(), compile=False)
    gallery.add(crops)
    model.neck.weight.data.uniform_()
    gallery.extractor.model.neck.weight.data.uniform_()
    gallery.save("g")
    assert Gallery.open("g", compile=False).search(crops[3])[0] == (crops[3], pytest.approx(1, abs=1e-3))


def test_add_rejects_a_box_without_pixels(gallery):
    frame = np.full((30, 40, 3), 99, np.uint8)
    for box in ([40, 0, 60, 20], [5, 5, 5.2, 20], [0, np.nan, 9, 9], [10, 10, 8, 8]):
        with pytest.raises(ReidError, match=r"boxes\[1\] .*no pixels"):
            gallery.add(frame, ["a", "b"], boxes=[[0, 0, 20, 20], box])
    assert not gallery.names


def test_add_with_boxes_stores_the_features_of_the_crops(gallery, extractor):
    frame = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
    boxes = [[-5, 0, 20, 20], [10, 5, 90, 30]]
    gallery.add(frame, ["a", "b"], boxes=boxes, channels="bgr")
    results = gallery.search_features(extractor(frame, boxes, channels="bgr"), extractor, top=1)
    assert results == [[(name, pytest.approx(1, abs=1e-5))] for name in "ab"]
