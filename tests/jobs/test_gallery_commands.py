"""`embed`, `index` and `search`, as Python functions and as commands."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reidzoo import Extractor, Gallery, ReidError, embed_images, index_images, search_gallery
from reidzoo.cli.main import main

pytest.importorskip("faiss")
EAGER_FP32 = {"compile": False, "precision": "fp32"}


@pytest.fixture
def extractor(run):
    return Extractor(run, **EAGER_FP32)


def run_command(*arguments):
    return main([*arguments, "compile=false", "precision=fp32"])


def test_functions_take_paths_and_return_results_without_printing(run, extractor, crops, capsys):
    handlers, expected = list(logging.getLogger("reidzoo").handlers), extractor(crops)
    embedded = embed_images(weights=Path(run), images=Path("crops"), output=Path("f.npz"), **EAGER_FP32)
    assert (embedded.paths, embedded.output, embedded.skipped) == (crops, Path("f.npz"), {})
    assert np.array_equal(embedded.features, np.load("f.npz")["features"])
    assert embedded.features == pytest.approx(expected, abs=1e-5)

    index_images(weights=Path(run), features=Path("f.npz"), output=Path("g"), **EAGER_FP32)
    indexed = index_images(gallery=Path("g"), remove=Path("crops/day 2"), **EAGER_FP32)
    assert (list(indexed.gallery.names), indexed.output) == (crops[:8], Path("g"))

    cosines = expected[:8] @ expected[9]
    second_best, best = np.argsort(cosines)[-2:]
    threshold = cosines[[second_best, best]].mean()
    matches = search_gallery(gallery=Path("g"), image=Path(crops[9]), threshold=threshold, **EAGER_FP32)
    assert matches == [(crops[best], pytest.approx(cosines[best], abs=1e-5))]
    assert (matches.min_score, matches.best_score) == (threshold, matches[0].score)
    assert capsys.readouterr().out == ""
    assert logging.getLogger("reidzoo").handlers == handlers


def test_commands_change_and_search_a_gallery(run, extractor, crops, capsys):
    assert run_command("embed", "weights=run", "images=crops/day 2") == 0
    assert run_command("index", "weights=run", "features=features.npz", "output=g") == 0
    assert run_command("index", "weights=run", "images=crops", "output=g") == 2
    assert run_command("index", "gallery=g", "images=crops", "approximate=true") == 0
    assert "Approximate search finds 100.0%" in capsys.readouterr().out
    assert run_command("search", "gallery=g", f"image={crops[1]}", "top=3", "format=json", "output=matches.png") == 0
    matches = json.loads(capsys.readouterr().out)
    assert (len(matches), matches[0]) == (3, {"path": crops[1], "score": pytest.approx(1, abs=0.01)})
    assert Image.open("matches.png").width > 200
    assert run_command("search", "gallery=g", f"image={crops[1]}", "top=1") == 0
    assert capsys.readouterr().out == f"rank   score  path\n   1   1.000  {crops[1]}\n"
    assert run_command("search", "gallery=g", f"image={crops[1]}", "threshold=2") == 0
    assert capsys.readouterr().out.startswith("No match. The best score is 1.000.")


def test_unreadable_images_are_listed_and_skipped(extractor, crops, capsys, caplog):
    caplog.set_level("INFO", "reidzoo")
    Path("crops/04 truncated.png").write_bytes(Path(crops[0]).read_bytes()[:200])
    Path("crops/empty.jpg").touch()
    Path("crops/notes.txt").touch()
    for command in (["embed", "output=f.npz"], ["index", "output=g"]):
        assert run_command(*command, "weights=run", "images=crops") == 2
        messages = capsys.readouterr().err + caplog.text
        caplog.clear()
        assert all(part in messages for part in ("04 truncated.png", "empty.jpg", "notes.txt", "2 of 14"))
    stored = np.load("f.npz")
    assert stored["paths"].tolist() == crops == list(Gallery.open("g", extractor).names)
    assert stored["features"] == pytest.approx(extractor(crops), abs=1e-5)

    for function in (embed_images, index_images):
        result = function(extractor, "crops", function.__name__)
        assert [Path(path).name for path in result.skipped] == ["04 truncated.png", "empty.jpg"]
        with pytest.raises(ReidError, match="1 of 1 images could not be read"):
            function(extractor, "crops/empty.jpg", "nothing")
        assert not Path("nothing").exists()


def test_sentences_are_embedded_one_per_line(made):
    extractor, sentences = Extractor(made("dual_path"), **EAGER_FP32), ["a red shirt", "blue trousers"]
    Path("sentences.txt").write_bytes(b"\xef\xbb\xbfa red shirt\r\n\r\n blue trousers\r\n")
    result = embed_images(extractor, sentences=Path("sentences.txt"))
    assert result.paths == sentences
    assert result.features == pytest.approx(extractor(text=sentences), abs=1e-5)
    with pytest.raises(ReidError, match="text= is empty"):
        embed_images(extractor, text=" ", output="blank.npz")


def test_model_settings_apply_to_a_checkpoint_and_options_are_rejected_for_an_extractor(run, extractor, crops):
    result = index_images(run, crops[0], "g", model={"image_size": [96, 32]}, **EAGER_FP32)
    assert tuple(result.gallery.extractor.image_size) == (96, 32)
    with pytest.raises(ReidError, match="cannot change the model in g"):
        search_gallery("g", crops[0], model={"image_size": [64, 32]})
    with pytest.raises(ReidError, match="precision cannot be applied to an existing Extractor"):
        embed_images(extractor, "crops", precision="bf16")


def test_stale_features_are_rejected(extractor, crops):
    embed_images(extractor, "crops", "f.npz")
    shutil.copy(crops[1], crops[0])
    with pytest.raises(ReidError, match=r"1 images have changed.*00\.png"):
        index_images(extractor, features="f.npz", output="g")
    shutil.rmtree("crops")  # as on another machine
    assert list(index_images(extractor, features="f.npz", output="g").gallery.names) == crops


def test_missing_files_leave_the_gallery_file_unchanged_unless_dropped(extractor, crops):
    index_images(extractor, "crops", "g")
    shutil.rmtree("crops/day 2")
    with pytest.raises(ReidError, match="missing=drop"):
        index_images(extractor, "crops", gallery="g")
    assert len(Gallery.open("g", extractor)) == 12
    index_images(extractor, "crops", gallery="g", missing="drop")
    assert list(Gallery.open("g", extractor).names) == crops[:8]


def test_path_removed_inside_the_indexed_directory_is_not_added_again(extractor, crops):
    index_images(extractor, "crops", "g")
    for path, expected in {"crops/day 2": crops[:8], "crops/00.png": crops[1:], "crops": crops}.items():
        result = index_images(extractor, "crops", f"without {Path(path).name}", gallery="g", remove=path)
        assert sorted(result.gallery.names) == expected


@pytest.mark.parametrize("command", ["embed weights=run text=man", "search gallery=g text=man", "index gallery=g"])
def test_modality_without_effect_is_rejected(command, capsys):
    assert main([*command.split(), "modality=infrared"]) == 2
    assert "modality=infrared has no effect" in capsys.readouterr().err
