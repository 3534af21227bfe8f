"""Renders the demo's people. Clothes and build depend on the identity; pose, lighting and clutter are random."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter

from reidzoo.datasets.synthetic.sentences import describe_person

HEIGHT, WIDTH = 128, 64
OVERSAMPLING = 2  # Pillow draws without antialiasing
Color = tuple[int, int, int]

# The palette is small, so that many people share a color and a model must learn the details.
CLOTH_COLORS: dict[str, Color] = {
    "black": (30, 30, 34),
    "white": (228, 228, 222),
    "grey": (125, 127, 130),
    "red": (185, 45, 45),
    "blue": (50, 80, 165),
    "green": (55, 130, 75),
    "yellow": (220, 195, 70),
    "brown": (115, 80, 50),
}
SKIN_COLORS: list[Color] = [(240, 200, 170), (205, 155, 115), (150, 105, 70), (95, 65, 45)]
HAIR_COLORS: list[Color] = [(25, 20, 20), (95, 60, 30), (205, 175, 100), (165, 165, 165)]
HAIR_NAMES = ("black", "brown", "blond|fair", "grey")


@dataclass(frozen=True)
class Person:
    """The appearance of one identity."""

    top: str
    pattern: str
    pattern_color: str
    long_sleeves: bool
    bottom: str
    bottom_style: str
    shoes: str
    bag: str
    bag_color: str
    skin: Color
    hair: Color
    long_hair: bool
    build: float

    @classmethod
    def sample(cls, random: Generator) -> Self:
        """Sample a random appearance."""
        top, pattern_color = (str(name) for name in random.permutation(list(CLOTH_COLORS))[:2])
        bottom, shoes, bag_color = (str(name) for name in random.choice(list(CLOTH_COLORS), 3))
        return cls(
            top=top,
            pattern=str(random.choice(["plain", "plain", "stripes", "band", "jacket", "logo"])),
            pattern_color=pattern_color,
            long_sleeves=random.random() < 0.5,
            bottom=bottom,
            bottom_style=str(random.choice(["trousers", "trousers", "shorts", "skirt"])),
            shoes=shoes,
            bag=str(random.choice(["none", "none", "backpack", "handbag"])),
            bag_color=bag_color,
            skin=SKIN_COLORS[random.integers(len(SKIN_COLORS))],
            hair=HAIR_COLORS[random.integers(len(HAIR_COLORS))],
            long_hair=random.random() < 0.4,
            build=random.uniform(0.85, 1.2),
        )

    def generate_caption(self, random: Generator) -> str:
        """Return a description in which each optional detail appears with probability 0.8."""

        def sample_detail(detail: str) -> str:
            return detail if random.random() < 0.8 else ""

        accent = self.pattern_color
        pattern = {"plain": "", "stripes": f"with {accent} stripes", "jacket": f"over something {accent}"}
        sleeves = sample_detail("long-sleeved" if self.long_sleeves else "short-sleeved")
        decoration = sample_detail(pattern.get(self.pattern, f"with a {accent} {self.pattern}"))
        top = f"a {self.top} {sleeves} shirt|top {decoration}"
        bottom = {"trousers": "{} trousers|pants", "shorts": "{} shorts", "skirt": "a {} skirt"}[self.bottom_style]
        clothes = [
            top.strip(),
            bottom.format(self.bottom),
            *filter(None, [sample_detail(f"{self.shoes} shoes|trainers")]),
        ]
        hair = f"{'long' if self.long_hair else 'short'} {sample_detail(HAIR_NAMES[HAIR_COLORS.index(self.hair)])} hair"
        carried = [f"a {self.bag_color} {self.bag}"] * (self.bag != "none")
        return describe_person("a person|pedestrian|passer-by", hair, clothes, carried, random)


@dataclass(frozen=True)
class Camera:
    """The background colors and the image quality of one camera."""

    wall: np.ndarray
    floor: np.ndarray
    gain: np.ndarray  # per channel: white balance and exposure
    blur: float
    noise: float

    @classmethod
    def sample(cls, random: Generator) -> Self:
        """Sample a random camera."""
        wall, floor = random.uniform(70, 190, (2, 1)) + random.uniform(-35, 35, (2, 3))
        gain = random.uniform(0.75, 1.1) * random.uniform(0.87, 1.13, 3)
        return cls(wall, floor, gain, blur=random.uniform(0.2, 1.0), noise=random.uniform(2, 7))


def draw_background(size: np.ndarray, camera: Camera, random: Generator) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    """Return a cluttered background of `size` (width, height), and a canvas that draws on it."""
    image = Image.new("RGB", tuple(size), _jitter_color(camera.wall, random))
    canvas = ImageDraw.Draw(image)
    canvas.rectangle((0, size[1] * random.uniform(0.45, 0.8), *size), _jitter_color(camera.floor, random))
    for _ in range(random.integers(3, 8)):
        _draw_clutter(canvas, random.uniform(0, size), random.uniform(0.05, 0.3, 2) * size, random)
    return image, canvas


def render_person(person: Person, camera: Camera, random: Generator) -> tuple[Image.Image, np.ndarray]:
    """Return the image, and its `[14, 3]` true keypoints as (x, y, confidence) fractions."""
    size = np.array([WIDTH, HEIGHT]) * OVERSAMPLING
    image, canvas = draw_background(size, camera, random)
    if random.random() < 0.2:
        passer_by = size * [random.choice([0.0, 1.0]), -0.03]
        _Figure(canvas, Person.sample(random), passer_by, 0.8 * size[1], random).draw()
    top = size * [random.uniform(0.42, 0.58), random.uniform(0, 0.08)]
    figure = _Figure(canvas, person, top, size[1] * random.uniform(0.84, 0.98), random)
    figure.draw()
    if random.random() < 0.2:
        _draw_clutter(
            canvas, size * [random.random(), random.uniform(0.6, 1)], random.uniform(0.1, 0.2, 2) * size, random
        )

    return apply_camera_effects(image, camera, random), np.pad(
        figure.compute_keypoints() / size, ((0, 0), (0, 1)), constant_values=1
    )


def apply_camera_effects(drawing: Image.Image, camera: Camera, random: Generator) -> Image.Image:
    """Downsample `drawing`, and apply the camera's blur, gain and noise."""
    pixels = np.asarray(drawing.reduce(OVERSAMPLING).filter(ImageFilter.GaussianBlur(camera.blur)))
    noisy_pixels = pixels * camera.gain * random.uniform(0.85, 1.15) + random.normal(0, camera.noise, pixels.shape)
    return Image.fromarray(noisy_pixels.clip(0, 255).astype(np.uint8))


def simulate_infrared(image: Image.Image, random: Generator) -> Image.Image:
    """Approximate a near-infrared camera: one channel, with its own response, blur and noise."""
    red, green, blue = np.moveaxis(np.asarray(image.filter(ImageFilter.GaussianBlur(0.8))) / 255, 2, 0)
    # Mostly red, and dyed cloth comes out brighter than gray of the same shade.
    response = (0.75 * red + 0.2 * green + 0.05 * blue + 0.5 * np.ptp([red, green, blue], axis=0)) ** 0.7
    noisy_pixels = 230 * response * random.uniform(0.8, 1.1) + random.normal(0, 5, response.shape)
    return Image.fromarray(noisy_pixels.clip(0, 255).astype(np.uint8))


def _jitter_color(color: np.ndarray, random: Generator) -> tuple[int, ...]:
    return tuple((color + random.uniform(-20, 20, 3)).clip(0, 255).astype(int).tolist())


def _draw_clutter(canvas: ImageDraw.ImageDraw, center: np.ndarray, radius: np.ndarray, random: Generator) -> None:
    shape = canvas.ellipse if random.random() < 0.4 else canvas.rectangle
    shape(
        (*(center - radius), *(center + radius)),
        _jitter_color(random.uniform(40, 210) + random.uniform(-45, 45, 3), random),
    )


class _Figure:
    """One person in one pose. Points are (x, y) in body heights, from the top of the head."""

    def __init__(
        self, canvas: ImageDraw.ImageDraw, person: Person, top: np.ndarray, height: float, random: Generator
    ) -> None:
        self.canvas, self.person, self.top, self.height = canvas, person, top, height
        self.from_behind = random.random() < 0.5
        self.half_width = 0.105 * person.build * random.uniform(0.7, 1.05)  # narrower when turned
        self.lean = random.uniform(-0.05, 0.05)
        self.stride = random.uniform(-0.03, 0.08, 2)
        self.swing = random.uniform(-0.02, 0.07, 2)

    def draw(self) -> None:
        for sign in (-1, 1):
            self._draw_leg(sign)
        self._draw_torso()
        for sign in (-1, 1):
            self._draw_arm(sign)
        self._draw_bag()
        self._draw_head()

    def compute_keypoints(self) -> np.ndarray:
        """Return the 14 keypoints in pixels. Seen from the front, the right side is on the left."""
        signs = (1, -1) if self.from_behind else (-1, 1)
        limbs = [
            joint
            for limb in (self._compute_arm_joints, self._compute_leg_joints)
            for sign in signs
            for joint in limb(sign)
        ]
        return np.array(self._convert_to_pixels(*limbs, (0, 0.005), (0, 0.16)))

    def _compute_leg_joints(self, sign: int) -> list[tuple[float, float]]:
        x, stride = sign * 0.5 * self.half_width, self.stride[int(sign > 0)]
        return [(x, 0.5), (x + sign * stride * 0.6, 0.73), (x + sign * stride, 0.95)]

    def _compute_arm_joints(self, sign: int) -> list[tuple[float, float]]:
        x, swing = sign * (self.half_width + 0.012), self.swing[int(sign > 0)]
        return [(x, 0.18), (x + sign * (0.015 + swing / 2), 0.34), (x + sign * swing, 0.5)]

    def _convert_to_pixels(self, *points: tuple[float, float]) -> list[tuple[float, float]]:
        return [
            (self.top[0] + (x + self.lean * (y - 0.5)) * self.height, self.top[1] + y * self.height) for x, y in points
        ]

    def _draw_line(self, color: Color, thickness: float, *points: tuple[float, float]) -> None:
        self.canvas.line(self._convert_to_pixels(*points), color, round(thickness * self.height), joint="curve")

    def _draw_ellipse(self, color: Color, x: float, y: float, x_radius: float, y_radius: float) -> None:
        self.canvas.ellipse(self._convert_to_pixels((x - x_radius, y - y_radius), (x + x_radius, y + y_radius)), color)

    def _draw_leg(self, sign: int) -> None:
        person, (hip, knee, ankle) = self.person, self._compute_leg_joints(sign)
        self._draw_line(person.skin, 0.055, hip, knee, ankle)
        covered = (hip, knee, ankle) if person.bottom_style == "trousers" else (hip, knee)
        self._draw_line(CLOTH_COLORS[person.bottom], 0.08 * person.build, *covered)
        self._draw_ellipse(CLOTH_COLORS[person.shoes], ankle[0], 0.965, 0.045, 0.028)

    def _draw_torso(self) -> None:
        person, half = self.person, self.half_width
        if person.bottom_style == "skirt":
            skirt = (-half, 0.5), (half, 0.5), (1.5 * half, 0.74), (-1.5 * half, 0.74)
            self.canvas.polygon(self._convert_to_pixels(*skirt), CLOTH_COLORS[person.bottom])
        self._draw_line(CLOTH_COLORS[person.top], 2 * half, (0, 0.17), (0, 0.53))
        accent = CLOTH_COLORS[person.pattern_color]
        if person.pattern == "stripes":
            for y in np.arange(0.22, 0.52, 0.07):
                self._draw_line(accent, 0.025, (-half, y), (half, y))
        elif person.pattern == "band":
            self._draw_line(accent, 0.08, (-half, 0.3), (half, 0.3))
        elif person.pattern == "jacket" and not self.from_behind:
            self._draw_line(accent, 0.06, (0, 0.17), (0, 0.53))
        elif person.pattern == "logo" and not self.from_behind:
            self._draw_ellipse(accent, 0, 0.3, 0.04, 0.04)

    def _draw_arm(self, sign: int) -> None:
        person, (shoulder, elbow, wrist) = self.person, self._compute_arm_joints(sign)
        self._draw_line(person.skin, 0.04, shoulder, elbow, wrist)
        self._draw_line(
            CLOTH_COLORS[person.top],
            0.052,
            *((shoulder, elbow, wrist) if person.long_sleeves else (shoulder, elbow)),
        )
        self._draw_ellipse(person.skin, wrist[0], 0.515, 0.022, 0.026)

    def _draw_bag(self) -> None:
        color, half = CLOTH_COLORS[self.person.bag_color], self.half_width
        if self.person.bag == "handbag":
            x = (half + 0.04) * (1 if self.from_behind else -1)
            self._draw_line(color, 0.1, (x, 0.52), (x, 0.63))
        elif self.person.bag == "backpack" and self.from_behind:
            self._draw_ellipse(color, 0, 0.33, 0.75 * half, 0.115)
        elif self.person.bag == "backpack":
            for x in (-0.6 * half, 0.6 * half):
                self._draw_line(color, 0.02, (x, 0.17), (x, 0.38))

    def _draw_head(self) -> None:
        person = self.person
        self._draw_line(person.skin, 0.045, (0, 0.12), (0, 0.18))
        reach = 0.11 if person.long_hair else 0.062
        self._draw_ellipse(person.hair, 0, 0.005 + reach, 0.06, reach)
        if not self.from_behind:
            self._draw_ellipse(person.skin, 0, 0.095, 0.044, 0.055)
