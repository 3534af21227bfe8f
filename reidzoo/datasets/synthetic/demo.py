"""`dataset=demo`: a synthetic dataset that is rendered from a seed, so that every command runs without a download."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt

from reidzoo.core.errors import ReidError
from reidzoo.core.registry import DATASETS
from reidzoo.core.samples import Dataset, Modality
from reidzoo.datasets.captions import build_caption_table, build_text_protocols
from reidzoo.datasets.keypoints import add_keypoints, write_keypoints
from reidzoo.datasets.layout import MARKET_FOLDERS, AnyTaskOptions, Naming, fixed_split, market_style_splits
from reidzoo.datasets.protocols import build_cross_modal_protocols
from reidzoo.datasets.synthetic.people import Camera, Person, render_person, simulate_infrared
from reidzoo.datasets.synthetic.vehicles import Car, render_car
from reidzoo.runtime.files import generate_cached_directory, read_json, write_json

RENDER_VERSION = 1  # increment it when the images change, to invalidate the cache
NAMING = Naming(r"(\d+)_c(\d+)_", "0001_c1_00.jpg")
CAMERA_COUNT = 6
CAMERAS_PER_PERSON = 4
INFRARED_CAMERAS = (2, 4, 6)  # any four cameras then include both modalities


class DemoOptions(AnyTaskOptions):
    """The settings of `dataset=demo`.

    Attributes:
        identities: The number of training identities, and also of test identities.
        shots: The number of images of an identity in each of its four cameras.
        seed: Determines every image.
    """

    identities: Annotated[int, Field(ge=2, le=5000)] = 100
    shots: Annotated[int, Field(ge=2, le=100)] = 3
    seed: NonNegativeInt = 0


@DATASETS.register("demo", DemoOptions)
def build_demo(options: DemoOptions) -> Dataset:
    """Synthetic people or vehicles, to suit the model, rendered on first use. Needs no download."""
    if options.root is not None:
        raise ReidError("dataset=demo is generated, so it has no dataset.root. For your own images use dataset=table.")
    name = f"demo-v{RENDER_VERSION}-{options.identities}x{options.shots}-seed{options.seed}-{options.task}"
    root = generate_cached_directory(name, partial(_render_images, options))
    dataset = fixed_split(
        "demo", None, market_style_splits(root, NAMING), "synthetic" + ", vehicles" * (options.task == "vehicle")
    )
    if options.task == "text":
        return add_keypoints(_add_captions(dataset, read_json(root / "captions.json"), options), root / "keypoints.npz")
    return _add_infrared_protocols(dataset) if options.task == "infrared" else dataset


def _add_captions(dataset: Dataset, captions: dict[str, list[str]], options: DemoOptions) -> Dataset:
    train, test = (
        build_caption_table(
            (path, identity, captions[Path(path).name])
            for path, identity in zip(table.source, table.identity, strict=True)
        )
        for table in (dataset.train, dataset.test)
    )
    return Dataset("demo", train, test, build_text_protocols(test, options.directions), "synthetic, captions")


def _add_infrared_protocols(dataset: Dataset) -> Dataset:
    train, test = (
        replace(table, modality=np.isin(table.get_camera_keys(), INFRARED_CAMERAS) * Modality.INFRARED)
        for table in (dataset.train, dataset.test)
    )
    protocols = build_cross_modal_protocols(test, dataset.protocols[0].trials[0])
    return replace(dataset, train=train, test=test, protocols=protocols, variant="synthetic, infrared")


def _render_images(options: DemoOptions, root: Path) -> None:
    train, query, gallery = (root / name for name in MARKET_FOLDERS)
    for directory in (train, query, gallery):
        directory.mkdir()
    random = np.random.default_rng(options.seed)
    cameras = [Camera.sample(random) for _ in range(CAMERA_COUNT)]
    paths, poses, captions = [], [], {}
    for identity in range(2 * options.identities):
        subject = (Car if options.task == "vehicle" else Person).sample(random)
        for camera in random.permutation(CAMERA_COUNT)[:CAMERAS_PER_PERSON]:
            for shot in range(options.shots):
                directory = train if identity < options.identities else gallery if shot else query
                path = directory / f"{identity:04d}_c{camera + 1}_{shot:02d}.jpg"
                if isinstance(subject, Car):
                    image = render_car(subject, cameras[camera], random)
                else:
                    image, pose = render_person(subject, cameras[camera], random)
                    paths.append(str(path))
                    poses.append(pose)
                    if options.task == "text":
                        captions[path.name] = [subject.generate_caption(random)] * (directory != gallery)
                if options.task == "infrared" and camera + 1 in INFRARED_CAMERAS:
                    image = simulate_infrared(image, random)
                image.save(path, quality=90)
    if options.task == "text":
        write_json(root / "captions.json", captions)
        write_keypoints(root / "keypoints.npz", root, paths, np.array(poses), "")
