import copy
import os
import shutil
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from matplotlib.figure import Figure

from reidzoo import ReidError, build_dataset, search_gallery
from reidzoo.inference import inputs
from reidzoo.reports.charts import plot_cmc
from reidzoo.retrieval.image_listing import list_images

pytest.importorskip("faiss")


@pytest.fixture
def gallery(gallery, crops):
    gallery.add(crops)
    return gallery


@pytest.fixture
def decoded_names(gallery, monkeypatch):
    names, open_image = [], inputs.open_image
    monkeypatch.setattr(inputs, "open_image", lambda path: names.append(Path(path).name) or open_image(path))
    return names


def assert_gallery_matches_directory(gallery, directory):
    paths = sorted(str(path.absolute()) for path in Path(directory).rglob("*.png"))
    assert sorted(gallery.names) == paths
    results = gallery.search_features(gallery.extractor(paths), gallery.extractor, top=len(paths))
    self_scores = [dict(matches)[path] for path, matches in zip(paths, results, strict=True)]
    assert self_scores == pytest.approx([1] * len(paths), abs=1e-5)


@pytest.mark.parametrize("is_approximate", [False, True])
def test_only_new_content_is_encoded(is_approximate, gallery, crops, decoded_names):
    if is_approximate:
        gallery.approximate()
    first, second, status = Path(crops[0]).read_bytes(), Path(crops[1]).read_bytes(), Path(crops[2]).stat()
    Path(crops[0]).write_bytes(second)
    Path(crops[1]).write_bytes(first)
    Path(crops[2]).write_bytes(Path(crops[3]).read_bytes() + b"\0")
    os.utime(crops[2], ns=(status.st_atime_ns, status.st_mtime_ns))
    Path(crops[4]).rename("crops/day 2/moved.png")
    shutil.copy(crops[5], "crops/copy.png")
    Path(crops[6]).touch()
    Path("crops/new.png").write_bytes(first + b"\0")
    gallery.add_directory("crops")
    assert sorted(decoded_names) == ["02.png", "new.png"]
    assert_gallery_matches_directory(gallery, "crops")


@pytest.mark.parametrize("rename", [os.rename, os.symlink])
def test_renamed_or_linked_directory_leaves_no_duplicates(rename, gallery, crops, decoded_names):
    Path(crops[0]).write_bytes(Path(crops[1]).read_bytes() + b"\0")
    rename("crops", "other")
    gallery.add_directory("other", missing="drop")
    assert decoded_names == ["00.png"]
    assert_gallery_matches_directory(gallery, "other")


@pytest.mark.parametrize("directory", ["crops", "renamed"])
def test_missing_files_raise_unless_a_policy_is_set(directory, gallery):
    shutil.rmtree("crops/day 2")
    Path("crops").rename(directory)
    with pytest.raises(ReidError, match="missing=drop"):
        gallery.add_directory(directory)
    assert len(gallery) == 12
    duplicate = copy.deepcopy(gallery)
    duplicate.add_directory(directory, missing="keep")
    assert len(duplicate) == 12
    gallery.add_directory(directory, missing="drop")
    assert_gallery_matches_directory(gallery, directory)


def test_rows_without_digests_are_not_duplicated_after_a_rename(gallery, crops):
    gallery.add_features(gallery.extractor(crops), crops, gallery.extractor)
    Path("crops").rename("renamed")
    with pytest.raises(ReidError, match="12 indexed files no longer exist"):
        gallery.add_directory("renamed")
    gallery.add_directory("renamed", missing="drop")
    assert_gallery_matches_directory(gallery, "renamed")


def test_drop_keeps_the_rows_of_an_unmounted_drive(gallery, crops):
    Path("local").mkdir()
    Path("local/00.png").write_bytes(Path(crops[1]).read_bytes() + b"\0")
    shutil.rmtree("crops")
    Path("crops").mkdir()
    with pytest.raises(ReidError, match="contains no images"):
        gallery.add_directory("crops", missing="drop")
    gallery.add_directory("local", missing="drop")
    assert list(gallery.names) == [*crops, str(Path("local/00.png").absolute())]


def test_another_modality_is_encoded_again(gallery, decoded_names):
    gallery.add_directory("crops/day 2", modality="infrared")
    assert (len(decoded_names), len(gallery)) == (4, 12)


def test_figures_are_never_read_as_crops(gallery, crops):
    gallery.save("g")
    search_gallery("g", crops[0], top=1, output="crops/sheet.png", weights=gallery.extractor)
    Path("crops/day 2/12.png").write_bytes(plot_cmc({"model": np.ones(20)}))
    Path("crops/pictures").mkdir()
    Figure((1, 1)).savefig("crops/pictures/cmc.png")  # as 0.5.0 wrote it
    assert sorted(list_images("crops").paths) == crops
    with pytest.raises(ReidError, match="figure"):
        gallery.add("crops/sheet.png")

    matplotlib.image.imsave("crops/pictures/crop.png", np.zeros((8, 4, 3)))
    assert len(build_dataset("folder", root="crops", test_share=0).train) == 5


def test_figure_in_an_existing_gallery_is_removed(gallery, crops):
    figure_path = Path("crops/chart.png").absolute()
    gallery.add(crops[0], [figure_path])
    figure_path.write_bytes(plot_cmc({"model": np.ones(20)}))
    gallery.add_directory("crops")
    assert list(gallery.names) == crops


def test_changed_file_that_cannot_be_decoded_is_removed(gallery, crops):
    Path(crops[0]).write_bytes(Path(crops[1]).read_bytes()[:200])
    gallery.add_directory("crops", unreadable=lambda index, error: None)
    assert sorted(gallery.names) == sorted(crops[1:])


def test_former_name_of_a_moved_file_is_removed_when_another_image_reuses_it(gallery, crops):
    Path("archive").mkdir()
    Path(crops[0]).rename("archive/first.png")
    shutil.copy(crops[1], "archive/second.png")
    shutil.copy(crops[2], crops[0])
    gallery.add_directory("archive")
    assert set(gallery.names) == {*crops[1:], *(str(path.absolute()) for path in Path("archive").iterdir())}


@pytest.mark.parametrize("path", ["link/..", "link/../", "link/../day 2/..", "link/../00.png"])
def test_dotdot_after_a_symlink_resolves_to_the_parent_of_its_target(path, crops):
    Path("link").symlink_to("crops/day 2")
    assert list_images(path).paths == (crops[:1] if path.endswith(".png") else crops)
