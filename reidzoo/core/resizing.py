"""The resize step of preprocessing, which runs as an image is decoded. It is importable without torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Resizing:
    """A model's input size, and the filter that resizes an image to it."""

    size: tuple[int, int]  # height, width
    interpolation: str  # a Pillow filter name, such as "bilinear"
