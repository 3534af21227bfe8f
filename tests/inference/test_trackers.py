"""The released trackers on a clip of real crops. Both are AGPL and not among our requirements."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from reidzoo import BoxmotAdapter, Extractor, export

os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
BOX_COUNT, FRAME_COUNT = 4, 12


@pytest.fixture
def weights(shared):
    return os.environ.get("TRACKER_WEIGHTS") or shared / "data/osnet_x0_25_market1501.pth"


@pytest.fixture
def clip(shared):
    """BGR frames, each with its boxes: crops that move over a gray background."""
    crops = [
        Image.open(path).convert("RGB") for path in sorted(shared.glob("data/vehicles/**/*.jpg"))[::97][:BOX_COUNT]
    ]
    frames = []
    for time in range(FRAME_COUNT):
        frame, boxes = Image.new("RGB", (960, 480), (110, 110, 115)), []
        for index, crop in enumerate(crops):
            left, top, width, height = 30 + 220 * index + 3 * time, 40 + 4 * time, 70 + 25 * index, 140 + 50 * index
            frame.paste(crop.resize((width, height)), (left, top))
            boxes.append([left, top, left + width, top + height])
        frames.append((np.ascontiguousarray(np.asarray(frame)[..., ::-1]), np.array(boxes, np.float32)))
    return frames


def compute_min_cosine(reference, actual):
    cosine = float((np.asarray(reference) * actual).sum(1).min())
    print(f"minimum cosine {cosine:.4f}")
    return cosine


@pytest.mark.parametrize("route", ["onnx", "adapter"])
def test_boxmot_keeps_identities_with_matching_features(route, weights, clip):
    boxmot, extractor = pytest.importorskip("boxmot"), Extractor(weights, precision="fp32")
    if route == "onnx":
        tracker = boxmot.BotSort(reid_weights=export(weights, "reid.onnx", target="boxmot").absolute(), use_cmc=False)
    else:
        tracker = boxmot.BotSort(reid_model=BoxmotAdapter(weights), use_cmc=False)
    identities = set()
    for frame, boxes in clip:
        tracks = tracker.update(np.hstack([boxes, [[0.9, 0]] * BOX_COUNT]).astype(np.float32), frame)
        identities |= {(int(row[4]), int(row[-1])) for row in tracks}
    assert (len(tracks), len(identities)) == (BOX_COUNT, BOX_COUNT)
    assert (
        compute_min_cosine(tracker._reid_model.get_features(boxes, frame), extractor(frame, boxes, channels="bgr"))
        > 0.99
    )


def test_adapter_implements_boxmot_encoder_and_matches_oriented_crops(weights, clip):
    pytest.importorskip("boxmot")
    from boxmot.reid import AppearanceEncoder
    from boxmot.reid.core import ReID

    adapter, (frame, _) = BoxmotAdapter(weights), clip[0]
    reference, boxes = (
        ReID(export(weights, "reid.onnx", target="boxmot").absolute()).model,
        np.array([[530, 160, 100, 200, 0.4]]),
    )
    assert isinstance(adapter, AppearanceEncoder)
    assert compute_min_cosine(reference.get_features(boxes, frame), adapter.get_features(boxes, frame)) > 0.98


@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_ultralytics_sends_rgb(channels, weights, clip):
    ultralytics = pytest.importorskip("ultralytics")
    from ultralytics.engine.results import Boxes
    from ultralytics.trackers import BOTSORT
    from ultralytics.utils import YAML, IterableSimpleNamespace

    settings = YAML.load(Path(ultralytics.__file__).parent / "cfg/trackers/botsort.yaml")
    file = export(weights, "reid.onnx", target="ultralytics", channels=channels)
    tracker = BOTSORT(IterableSimpleNamespace(**settings | {"with_reid": True, "model": str(file), "gmc_method": None}))
    identities = set()
    for frame, boxes in clip:
        detections = Boxes(
            torch.tensor(np.hstack([boxes, [[0.9, 0]] * BOX_COUNT]), dtype=torch.float32), frame.shape[:2]
        ).numpy()
        tracks = tracker.update(detections, frame)
        identities |= {(int(row[4]), int(row[-1])) for row in tracks}
    assert (len(tracks), len(identities)) == (BOX_COUNT, BOX_COUNT)
    crops = tracker.encoder._crop_detections(frame, detections.xywh)  # it widens each box
    actual = Extractor(weights, precision="fp32")(crops, channels="bgr")
    assert (compute_min_cosine(tracker.encoder(frame, detections.xywh), actual) > 0.99) == (channels == "rgb")
