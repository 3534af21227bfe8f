"""`BoxmotAdapter`: an extractor with the interface that boxmot's trackers and pipelines call."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image

from reidzoo.core.arrays import convert_to_array
from reidzoo.inference.extractor import Extractor
from reidzoo.zoo.build import ModelSource


class BoxmotAdapter:
    """Supplies appearance features to a boxmot tracker, and implements boxmot's `AppearanceEncoder` protocol.

    A tracker needs a row per box, so an empty box is embedded as a black image.

    Args:
        extractor: An `Extractor`, or the model or weights from which to create one.
        modality: `"visible"` or `"infrared"`.

    Example:
        ```python
        from boxmot import BotSort

        tracker = BotSort(reid_model=BoxmotAdapter("runs/my_run"))
        tracks = tracker.update(detections, frame)
        ```
    """

    requirements = SimpleNamespace(masks=False)

    def __init__(self, extractor: Extractor | ModelSource, modality: str = "visible") -> None:
        self.extractor = extractor if isinstance(extractor, Extractor) else Extractor(extractor)
        self.embedding_dim, self.modality = self.extractor.embedding_dim, modality

    def get_features(self, boxes: Any, image: np.ndarray) -> np.ndarray:
        """Embed the boxes of one frame.

        Args:
            boxes: `[n, 4]` as left, top, right and bottom, or `[n, 5]` as center x, center y, width, height and angle
                in radians.
            image: A `[height, width, 3]` uint8 frame in BGR order.

        Returns:
            `[n, embedding_dim]` unit-length embeddings.
        """
        return self._embed_boxes(boxes, image, "bgr")

    def encode(self, frames: Sequence[Any], detections: Sequence[Any]) -> list[torch.Tensor]:
        """Embed the detections of several frames.

        Args:
            frames: boxmot's frames, each with a `[3, height, width]` RGB `image`.
            detections: boxmot's detections for each frame.

        Returns:
            An `[n, embedding_dim]` tensor per frame.
        """
        return [
            torch.from_numpy(self._embed_boxes(frame_detections.geometry.values, frame.image.permute(1, 2, 0), "rgb"))
            for frame, frame_detections in zip(frames, detections, strict=True)
        ]

    def _embed_boxes(self, boxes: Any, frame: Any, channels: str) -> np.ndarray:
        boxes = convert_to_array(boxes)
        if boxes.shape[1:] != (5,):
            return self.extractor(frame, boxes, modality=self.modality, channels=channels, allow_empty=True)
        crops = self._crop_oriented_boxes(boxes, convert_to_array(frame))
        return self.extractor(crops, modality=self.modality, channels=channels)

    def _crop_oriented_boxes(self, boxes: np.ndarray, frame: np.ndarray) -> Iterator[np.ndarray]:
        """Rotate each box so that its longer edge is vertical, or horizontal if the model's input is wide."""
        image, (model_height, model_width) = Image.fromarray(frame), self.extractor.image_size
        for x, y, width, height, angle in np.nan_to_num(boxes, posinf=0, neginf=0).clip(max=2 * max(image.size)):
            if (width > height) == (model_height >= model_width):
                width, height, angle = height, width, angle + np.pi / 2
            angle = (angle + np.pi / 2) % np.pi - np.pi / 2
            size, cos, sin = (max(1, round(width)), max(1, round(height))), np.cos(angle), np.sin(angle)
            left, top = x - (cos * size[0] - sin * size[1]) / 2, y - (sin * size[0] + cos * size[1]) / 2
            matrix = cos, -sin, left, sin, cos, top
            yield np.asarray(image.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR))
