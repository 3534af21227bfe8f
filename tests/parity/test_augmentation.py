"""Our augmentations and samplers against those that the authors' scripts build, at the recipes' own sizes."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp

from reidzoo.config.compose import compose
from reidzoo.config.overrides import nest_keys
from reidzoo.core.registry import SAMPLERS
from reidzoo.inference.encoding import build_loader
from reidzoo.loading.augment import build_augmentations
from reidzoo.runtime.devices import Runtime
from reidzoo.zoo.build import create_model, disable_pretraining

from .references import REFERENCES, run_reference

SAMPLE_COUNT, CONTROL_SAMPLE_COUNT, CHUNK_SIZE = 2000, 500, 20
MIN_P_VALUE = 1e-3
# By model: a setting to change, and the statistic that must detect it.
CONTROLS = {
    "bot": ({"augment.crop.padding": 5}, "shift_x"),
    "osnet_x1_0": ({"augment.flip.probability": 0.3}, "is_mirrored"),
    "transreid": ({"model.interpolation": "bilinear"}, "matches_source"),
    "agw": ({"model.interpolation": "bicubic"}, "matches_source"),
    "deen": ({"augment.erase.area": [0.2, 0.5]}, "erased_height"),
}


class LoaderBuilt(Exception):
    """Stops an authors' script at its first epoch."""


def compute_shift(is_padding, is_content):
    """From two [length] masks: the padding before the content, minus the padding after it."""
    is_margin = is_padding & ~is_content
    return int(is_margin[: len(is_margin) // 2].sum() - is_margin[len(is_margin) // 2 :].sum())


def infer_parameters(pixels, source):
    """The augmentation parameters that turned `source` into `pixels`. Both are [3, height, width], from 0 to 255."""
    is_gray = np.ptp(pixels, axis=0) < 0.01
    is_erased = ~is_gray & (np.abs(pixels - pixels.round()).max(0) > 0.01)  # fill values are not integers
    is_padding = np.abs(pixels).max(0) < 0.01
    is_content = ~(is_erased | is_padding)
    shift_y, shift_x = (compute_shift(is_padding.any(axis), is_content.any(axis)) for axis in (1, 0))
    parameters = {"shift_y": shift_y, "shift_x": shift_x, "is_gray": is_gray[is_content].all()}
    if parameters["is_gray"]:
        source = np.tensordot([0.299, 0.587, 0.114], source, 1)[None]
    errors = [
        np.abs(np.roll(candidate, (shift_y, shift_x), (1, 2)) - pixels).max(0)[is_content].max()
        for candidate in (source, source[..., ::-1])
    ]
    parameters |= {"is_mirrored": errors[1] < errors[0], "is_erased": is_erased.any()}
    if not is_erased.any():  # a wide rectangle can hide the shift, so only these images are compared pixel by pixel
        parameters["matches_source"] = min(errors) < 0.51  # Pillow rounds grayscale values to integers
    else:
        rows, columns = (np.flatnonzero(is_erased.any(axis)) for axis in (1, 0))
        parameters |= {"erased_top": rows[0], "erased_left": columns[0]}
        parameters |= {"erased_height": len(rows), "erased_width": len(columns)}
        for channel, fill in enumerate(pixels[:, is_erased].astype(float)):
            parameters |= {f"fill_mean_{channel}": fill.mean().round(1), f"fill_std_{channel}": fill.std().round(1)}
    return parameters


class Comparison:
    """Both sides augment the first training image `SAMPLE_COUNT` times."""

    def __init__(self, name):
        def stop_script(run):
            self.reference_loader = run.loader
            raise LoaderBuilt

        with pytest.raises(LoaderBuilt):
            run_reference(name, stop_script)
        self.name, self.dataset = name, REFERENCES[name].build_dataset()
        self.config, loader = self.build_loader({})
        self.preprocessing, self.source = (
            loader.preprocessing,
            loader.read_pixels(0).transpose(2, 0, 1).astype(np.float32),
        )

        image, transform = Image.open(self.dataset.train.source[0]), self.reference_loader.dataset.transform
        if self.dataset.name == "sysu":  # pre_process_sysu.py resizes the images before training
            (size,) = (step.size for step in transform.transforms if type(step).__name__ == "RandomCrop")
            image = np.asarray(image.resize(size[::-1], Image.Resampling.LANCZOS))
        self.reference_samples = self.collect_samples(transform(image) for _ in range(SAMPLE_COUNT))

    def build_loader(self, overrides):
        config = compose(nest_keys({"model.name": self.name, "dataset.name": self.dataset.name, **overrides}))
        with torch.device("meta"):
            model = create_model(disable_pretraining(config.model), self.dataset.info)
        return config, build_loader(model, self.dataset.train, self.dataset.name, Runtime.choose("cpu"), 2**20)

    def collect_samples(self, images):
        (mean, std), samples = self.preprocessing.get_statistics(torch.device("cpu")), defaultdict(list)
        for image in images:
            pixels = (255 * (image * std + mean)).contiguous().numpy()
            for name, value in infer_parameters(pixels, self.source).items():
                samples[name].append(float(value))
        return samples

    def compute_p_values(self, sample_count, overrides):
        """A two-sample Kolmogorov-Smirnov test of each parameter. One that only one side has gets 0."""
        config, loader = self.build_loader(overrides)
        torch.manual_seed(0)
        plan = np.zeros((sample_count // CHUNK_SIZE, CHUNK_SIZE), int)
        batches = loader.iter_batches(plan, build_augmentations(config.augment, loader.preprocessing))
        actual = self.collect_samples(image for batch in batches for image in batch.images)
        expected = self.reference_samples
        return dict.fromkeys(actual | expected, 0) | {
            name: ks_2samp(actual[name], expected[name], method="asymp").pvalue for name in actual if name in expected
        }


@pytest.fixture(scope="module", params=REFERENCES)
def comparison(request):
    return Comparison(request.param)


def test_augmentations_match_reference(comparison):
    p_values = comparison.compute_p_values(SAMPLE_COUNT, {})
    print(comparison.name, f"smallest of {len(p_values)} p-values: {min(p_values.values()):.2g}")
    assert min(comparison.reference_samples["matches_source"]) == 1
    assert {name: p_value for name, p_value in p_values.items() if not p_value > MIN_P_VALUE} == {}


def test_changed_augmentation_is_detected(comparison):
    overrides, statistic = CONTROLS[comparison.name]
    assert comparison.compute_p_values(CONTROL_SAMPLE_COUNT, overrides)[statistic] < MIN_P_VALUE


def test_sampler_matches_reference(comparison):
    """The batch size, the number of identities in a batch and the number of batches in an epoch."""
    loader, table, config = comparison.reference_loader, comparison.dataset.train, comparison.config
    if comparison.dataset.name == "sysu":  # each item is a pair of images
        pairs = loader.dataset.train_color_label[loader.sampler.index1].reshape(-1, loader.batch_size)
        expected = np.tile(pairs, 2)
    else:
        items = getattr(loader.dataset, "dataset", None) or loader.dataset.train
        expected = np.array([[items[index][1] for index in batch] for batch in loader.batch_sampler])
    sampler = SAMPLERS.build(config.stages["main"].sampler, table, config.train.batch_size)
    actual = table.identity[np.array(sampler.epoch(np.random.default_rng(0)))]
    assert actual.shape[1] == expected.shape[1]
    assert len(actual) == pytest.approx(len(expected), rel=0.02)  # an identity sampler's epochs vary in length
    actual_count, expected_count = (np.mean([len(set(batch)) for batch in side]) for side in (actual, expected))
    assert actual_count == pytest.approx(expected_count, rel=0.02)
