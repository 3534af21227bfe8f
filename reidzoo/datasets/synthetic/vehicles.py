"""Renders the demo's vehicles. Body, paint and trim depend on the identity; heading, lighting and clutter vary."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.random import Generator
from PIL import Image

from reidzoo.datasets.synthetic.people import (
    CLOTH_COLORS,
    OVERSAMPLING,
    Camera,
    Color,
    apply_camera_effects,
    draw_background,
)

IMAGE_SIZE = 96
GLASS, TIRE, LAMP = (60, 85, 105), (22, 22, 24), (250, 235, 170)
# The cabin's rear foot, rear top, front top and front foot along the length, and its roof's height.
BODIES = {
    "saloon": (0.18, 0.3, 0.58, 0.72, 0.66),
    "hatchback": (0.02, 0.12, 0.56, 0.72, 0.68),
    "van": (0.0, 0.01, 0.74, 0.88, 0.88),
    "pickup": (0.42, 0.44, 0.66, 0.78, 0.72),
}


@dataclass(frozen=True)
class Car:
    """The appearance of one identity."""

    body: str
    paint: Color
    roof: Color
    trim: str
    trim_color: Color
    hubs: Color
    roof_box: bool

    @classmethod
    def sample(cls, random: Generator) -> Self:
        """Sample a random appearance."""
        paint, accent, hubs = (CLOTH_COLORS[name] for name in random.permutation(list(CLOTH_COLORS))[:3])
        body, trim = random.choice(list(BODIES)), random.choice(["none", "stripe", "door", "badge"])
        return cls(
            str(body),
            paint,
            accent if random.random() < 0.3 else paint,
            str(trim),
            accent,
            hubs,
            random.random() < 0.25,
        )


def render_car(car: Car, camera: Camera, random: Generator) -> Image.Image:
    """Return an image of `car` in a random pose."""
    size = np.array([IMAGE_SIZE, IMAGE_SIZE]) * OVERSAMPLING
    image, canvas = draw_background(size, camera, random)
    length, height = random.choice([-1, 1]) * random.uniform(0.65, 0.98), random.uniform(0.6, 0.8)
    center, ground, slope = random.uniform(0.45, 0.55), random.uniform(0.78, 0.92), random.uniform(-0.18, 0.18)

    def draw_polygon(color: Color, *points: tuple[float, float]) -> None:
        """Points run from the rear to the front, and from the ground up."""
        image_points = [(center + (x - 0.5) * length, ground - y * height + (x - 0.5) * slope) for x, y in points]
        canvas.polygon([(x * size[0], y * size[1]) for x, y in image_points], color)

    def draw_box(color: Color, rear: float, front: float, low: float, high: float) -> None:
        draw_polygon(color, (rear, low), (front, low), (front, high), (rear, high))

    def draw_disc(color: Color, x: float, y: float, radius: float) -> None:
        draw_polygon(
            color,
            *((x + radius * np.cos(angle), y + 1.2 * radius * np.sin(angle)) for angle in np.arange(0, 6.28, 0.4)),
        )

    rear, rear_top, front_top, front, roof = BODIES[car.body]
    if car.roof_box:
        draw_box(car.hubs, rear_top + 0.02, front_top - 0.02, roof, roof + 0.09)
    draw_polygon(car.roof, (rear, 0.42), (rear_top, roof), (front_top, roof), (front, 0.42))
    draw_polygon(
        GLASS,
        (rear + 0.06, 0.45),
        (rear_top + 0.04, roof - 0.06),
        (front_top - 0.02, roof - 0.06),
        (front - 0.05, 0.45),
    )
    draw_polygon(car.paint, (0, 0.1), (0, 0.43), (front, 0.43), (1, 0.35), (1, 0.1))
    if car.trim == "stripe":
        draw_box(car.trim_color, 0, 1, 0.26, 0.32)
    elif car.trim == "door":
        draw_box(car.trim_color, 0.4, 0.64, 0.14, 0.42)
    elif car.trim == "badge":
        draw_disc(car.trim_color, 0.5, 0.28, 0.07)
    draw_box(LAMP, 0.95, 1, 0.27, 0.34)
    for axle in (0.2, 0.8):
        draw_disc(TIRE, axle, 0.1, 0.1)
        draw_disc(car.hubs, axle, 0.1, 0.055)
    return apply_camera_effects(image, camera, random)
