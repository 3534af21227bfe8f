"""SIGKILL at random times must leave every stored file usable. Set KILLS=50 in the environment for a longer trial."""

import multiprocessing
import os
import random
import shutil
import signal
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from reidzoo import Gallery, build_dataset, build_model, train

from .helpers import assert_equal_weights, read_state, start_process

KILL_COUNT = -(-int(os.environ.get("KILLS", 9)) // 3)  # in each test
# Each program sends a message to `pipe` when it starts, and then after each save.
TRAIN_PROGRAM = """
from pathlib import Path
from reidzoo import train
from reidzoo.training.checkpoints import CheckpointWriter
save = CheckpointWriter.save_checkpoint
CheckpointWriter.save_checkpoint = lambda writer, *arguments: (save(writer, *arguments), pipe.send(writer.saved_step))
pipe.send(0)
train(argument | ({"resume": "run"} if Path("run/config.yaml").exists() else {}))
"""
CACHE_PROGRAM = """
import os
from reidzoo import build_dataset
os.environ["REIDZOO_CACHE"] = argument
pipe.send(0)
build_dataset("demo", identities=8, shots=2)
"""
GALLERY_PROGRAM = """
import numpy as np
from reidzoo import Gallery
gallery = Gallery.open("g")
pipe.send(len(gallery))
while True:
    gallery.add_features(np.eye(1, argument, len(gallery) % 7), [len(gallery)], gallery.extractor)
    gallery.save("g")
    pipe.send(len(gallery))
"""

Outcome = namedtuple("Outcome", "seconds messages is_killed")


def run_program(source, argument, kill_after_seconds=None, start_method="forkserver"):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = start_process(source, {"pipe": sender, "argument": argument}, start_method)
    assert receiver.poll(120)
    start_time = time.monotonic()
    process.join(kill_after_seconds)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    messages = list(iter(lambda: receiver.recv() if receiver.poll() else None, None))
    return Outcome(time.monotonic() - start_time, messages, process.exitcode == -signal.SIGKILL)


def test_killed_training_resumes_exactly(tiny_run):
    overrides = {"train.epochs": 3, "train.checkpoint_minutes": 1e-9, "model.image_size": [32, 16]}
    settings, generator = tiny_run("resnet50_lml", **overrides), random.Random(0)
    seconds, kill_count = run_program(TRAIN_PROGRAM, settings).seconds, 0
    shutil.move("run", "uninterrupted")
    while kill_count < KILL_COUNT:
        shutil.rmtree("run", ignore_errors=True)
        _, saved_steps, is_killed = run_program(TRAIN_PROGRAM, settings, generator.uniform(0.1, 1) * seconds)
        kill_count += is_killed
        if saved_steps[-1]:
            assert read_state().position.step >= saved_steps[-1]
            build_model(weights="run")
        train(settings | ({"resume": "run"} if Path("run/config.yaml").exists() else {}))
        assert_equal_weights("run", "uninterrupted")
        assert [path.name for path in Path("run").glob(".*")] in ([], [".lock"])


def test_killed_dataset_generation_leaves_no_partial_cache(monkeypatch):
    def read_images(cache_directory):
        monkeypatch.setenv("REIDZOO_CACHE", cache_directory)
        return [Path(path).read_bytes() for path in build_dataset("demo", identities=8, shots=2).list_image_paths()]

    seconds, generator = run_program(CACHE_PROGRAM, "complete").seconds, random.Random(0)
    expected, kill_count = read_images("complete"), 0
    while kill_count < KILL_COUNT:
        shutil.rmtree("cache", ignore_errors=True)
        kill_count += run_program(CACHE_PROGRAM, "cache", generator.uniform(0.1, 1) * seconds).is_killed
        assert read_images("cache") == expected
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(run_program, [CACHE_PROGRAM] * 2, ["concurrent"] * 2))
    assert read_images("concurrent") == expected


def test_killed_gallery_save_keeps_every_saved_row(tiny_model):
    model, generator = build_model("bot", **tiny_model("bot")), random.Random(0)
    gallery, basis = Gallery(model), np.eye(7, model.num_features, dtype=np.float32)
    gallery.add_features(basis[np.arange(50_000) % 7], range(50_000), gallery.extractor)
    gallery.save("g")
    for _ in range(KILL_COUNT):
        saved_count = run_program(GALLERY_PROGRAM, model.num_features, generator.uniform(0, 0.3)).messages[-1]
        gallery = Gallery.open("g")
        assert len(gallery) in (saved_count, saved_count + 1)
        assert np.array_equal(gallery._rows.columns["embedding"], basis[np.arange(len(gallery)) % 7])
    gallery.save("g")
    assert {path.name for path in Path().iterdir()} <= {"g", ".g.lock"}


def test_spawned_process_gives_the_same_weights(tiny_run):
    settings = tiny_run(**{"train.max_steps": 2, "train.loggers": []})
    run_program(TRAIN_PROGRAM, settings, start_method="spawn")
    train(settings | {"output": "expected"})
    assert_equal_weights("run", "expected")
