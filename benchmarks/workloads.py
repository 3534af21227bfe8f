"""The inputs of everything.py: a directory of crops with arbitrary labels, and a model with random weights."""

import csv
import shutil
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

SMALL_IMAGES, LARGE_IMAGES = 16, (32, 2000)  # a large job's count lies between these two
SMALL_BATCH = 16
LARGE_GALLERY, LARGE_PAIR_GALLERY = 50_000_000, 1000  # numbers in all its features, or images where pairs are scored
TRAINING_IMAGES = 1024
SYSU = "Datasets/SYSU-MM01"  # where DEEN's scripts look
TRAINING_IDENTITIES = range(600, 612)
SMALL_SYSU_LAYOUT = [(camera, identity, 2) for camera in range(1, 7) for identity in (1, 2)]
# The stage that most of a run is spent in, and no pose detector.
SETTINGS: dict[str, dict[str, Any]] = {
    "dual_path": {"stages.frozen": False},
    "galm": {"stages.frozen": False, "model.pose": "template"},
    "gna_rnn": {"stages.identities": False},
}


def write_market_layout(crops: str, directory: Path, counts: dict[str, int], shots: int = 8) -> Path:
    """Copies of the crops, named as Market-1501's are, so that every peer's reader takes them."""
    files = cycle(sorted(Path(crops).rglob("*.jpg")))
    for split, count in counts.items():
        (directory / split).mkdir(parents=True)
        for n in range(count):
            shutil.copy(next(files), directory / split / f"{1 + n // shots:04}_c{1 + n % 4}s1_{n:06}_00.jpg")
    return directory


def list_images(directory: str | Path) -> list[str]:
    return sorted(map(str, Path(directory).glob("*.jpg")))


def generate_captions(count: int) -> list[str]:
    import numpy as np

    random = np.random.default_rng(count)  # CUHK-PEDES's have 23.5 words on average
    phrases = (random.choice(200, (random.integers(4, 9), 2)) for _ in range(count))
    return [" and ".join(f"a word{first} word{second}" for first, second in pairs) for pairs in phrases]


def write_table(file: Path, task: str, training: list[str], test: list[str]) -> None:
    """Every fourth test image is a query, or for text, each has a caption that is one."""
    with file.open("w", newline="") as output:
        rows = csv.writer(output)
        rows.writerow(["path", "identity", "split", *(["caption"] if task == "text" else ["camera", "modality"])])
        for split, paths in (("train", training), ("test", test)):
            for n, (path, caption) in enumerate(zip(paths, generate_captions(len(paths)), strict=True)):
                identity, infrared = f"{split}{n // 8}", task == "infrared" and n % (2 if split == "train" else 4) == 0
                if task == "text":
                    rows.writerow([path, identity, split, caption])
                else:
                    role = split if split == "train" else "gallery" if n % 4 else "query"
                    rows.writerow([path, identity, role, n % 4, "infrared" if infrared else "visible"])


def draw_sysu(
    root: Path, directory_specs: Sequence[tuple[int, ...]] = SMALL_SYSU_LAYOUT, images_per_identity: int = 24
) -> None:
    """`directories` lists the test set's (camera, identity, images)."""
    import numpy as np

    from reidzoo.datasets.synthetic.people import Camera, Person, render_person, simulate_infrared

    random = np.random.default_rng(0)
    cameras = {number: Camera.sample(random) for number in range(1, 7)}
    test = sorted({identity for _, identity, _ in directory_specs})
    people = {identity: Person.sample(random) for identity in [*test, *TRAINING_IDENTITIES]}
    prepared: dict[str, list[tuple[np.ndarray, int]]] = {"rgb": [], "ir": []}
    for camera, identity, count in [
        *directory_specs,
        *((c, i, images_per_identity) for c in (1, 3) for i in TRAINING_IDENTITIES),
    ]:
        (directory := root / f"cam{camera}/{identity:04d}").mkdir(parents=True)
        for number in range(1, count + 1):
            image = render_person(people[identity], cameras[camera], random)[0]
            image = (simulate_infrared(image, random) if camera in (3, 6) else image).convert("RGB").resize((110, 284))
            image.save(directory / f"{number:04d}.jpg")
            if identity in TRAINING_IDENTITIES:
                label = TRAINING_IDENTITIES.index(identity)
                prepared["ir" if camera == 3 else "rgb"].append((np.asarray(image.resize((144, 384))), label))
    for modality, rows in prepared.items():  # they train from arrays made beforehand
        for name, column in zip(("img", "label"), zip(*rows, strict=True), strict=True):
            np.save(root / f"train_{modality}_resized_{name}.npy", np.array(column))
    root.with_name("SYSUMM01").symlink_to(root)  # train.py spells it so
    (root / "exp").mkdir()
    for name, identities in {"train": TRAINING_IDENTITIES[:-1], "val": TRAINING_IDENTITIES[-1:], "test": test}.items():
        (root / f"exp/{name}_id.txt").write_text(",".join(map(str, identities)))


def prepare_workload(name: str, crops: str, temporary_directory: str, teraflops: float) -> dict[str, Any]:
    """Writes one model's files into `temporary_directory`, and describes them."""
    import torch

    from reidzoo import Gallery, build_dataset
    from reidzoo.config.overrides import nest_keys
    from reidzoo.config.recipes import read_recipe
    from reidzoo.reports.flops import count_gigaflops
    from reidzoo.zoo.build import build_configured_model, configure
    from reidzoo.zoo.checkpoint import save_model

    directory, task = Path(temporary_directory), read_recipe(name).task or "person"
    settings = {"model": name, "model.pretrained": False, **SETTINGS.get(name, {})}
    config, _ = configure(nest_keys(settings))
    gigaflops = count_gigaflops(config.model)
    counts = {
        "small": SMALL_IMAGES,
        "large": 8 * round(min(max(1e3 * teraflops / gigaflops, LARGE_IMAGES[0]), LARGE_IMAGES[1]) / 8),
    }
    splits = {"bounding_box_train": TRAINING_IMAGES, "bounding_box_test": 8, "query": 8}
    write_market_layout(crops, directory / "market", splits | counts)
    if name == "deen":
        draw_sysu(directory / SYSU)
    write_table(
        directory / "train.csv", task, *(list_images(directory / "market" / s) for s in ("bounding_box_train", "small"))
    )
    for size in counts:
        write_table(directory / f"{size}.csv", task, [], list_images(directory / "market" / size))
    model = build_configured_model(config, None, build_dataset("table", str(directory / "train.csv"), task=task).info)
    save_model(model, directory / "model.safetensors")

    gallery, has_features = Gallery(str(directory / "model.safetensors"), compile=False), model.scorer is None
    gallery.add(list_images(directory / "market/small"))
    gallery.save(directory / "small.gallery")
    stored = {
        "small": SMALL_IMAGES,
        "large": LARGE_GALLERY // model.num_features if has_features else LARGE_PAIR_GALLERY,
    }
    names = [str(n) for n in range(stored["large"] - SMALL_IMAGES)]
    if has_features:
        gallery.add_features(torch.randn(len(names), model.num_features), names, gallery.extractor)
    else:  # the same rows again, as encoding them would take minutes
        source_rows = [n % SMALL_IMAGES for n in range(len(names))]
        gallery._rows.append(names, {key: rows[source_rows] for key, rows in gallery._rows.columns.items()})
    gallery.save(directory / "large.gallery")
    return {
        "name": name,
        "directory": temporary_directory,
        "task": task,
        "settings": settings | {"dataset": "table", "dataset.root": str(directory / "train.csv")},
        "image_size": model.preprocessing.size,
        "flip": config.test.flip,
        "has_features": has_features,
        "gigaflops": gigaflops,
        "images": counts,
        "stored": stored,
        "row_bytes": model.num_features if has_features else 0,  # in a sketch
        "batch": {"small": SMALL_BATCH, "large": config.train.batch_size},
        "caption": generate_captions(TRAINING_IMAGES)[0],
    }
