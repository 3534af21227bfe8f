"""An evaluation that is large enough to compile must give the torch model's embeddings."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import adaptive_avg_pool2d

from reidzoo import build_dataset
from reidzoo.core.batch import OutputShape
from reidzoo.core.model import ModelOptions, ReidModel
from reidzoo.core.samples import VIEWPOINT
from reidzoo.inference.encoding import encode_rows
from reidzoo.loading.loader import Loader
from reidzoo.runtime.devices import Runtime


class Plugin(ReidModel):
    name = "plugin"

    def __init__(self, trained_on, transform):
        super().__init__(ModelOptions(pretrained=False, image_size=(16, 16)), trained_on)
        self.transform, self.output_shapes = transform, {"embedding": OutputShape(12)}

    def encode(self, batch):
        return {"embedding": self.transform(adaptive_avg_pool2d(batch.images, 2).flatten(1), batch)}


def negate_camera_one_in_place(colors, batch):
    signs = torch.ones(len(colors), 1)
    signs[:, 0] = 1 - 2 * (batch.camera == 1)
    return colors * torch.tensor(signs.tolist())


# The three rows that are compared with torch have neither camera 1 nor row 7.
UNTRACEABLE = {
    "camera_list": negate_camera_one_in_place,
    "camera_mask": lambda colors, batch: -colors if len(colors[batch.camera == 1]) else colors,
    "camera_where": lambda colors, batch: -colors if len(torch.where(batch.camera == 1)[0]) else colors,
    "pixel_branch": lambda colors, batch: colors if colors.max() < 100 else -colors,
    "row": lambda colors, batch: colors + (batch.row == 7)[:, None],
    "identity": lambda colors, batch: colors + batch.identity[:, None],
    "viewpoint": lambda colors, batch: colors + batch.extras.get(VIEWPOINT, torch.zeros(1))[:, None],
    "has_viewpoint": lambda colors, batch: 2 * colors if VIEWPOINT in batch.extras else colors,
    "batch_mean": lambda colors, batch: colors - colors.mean(0) / 2,
}


@pytest.fixture
def compare_with_torch(monkeypatch, caplog):
    def compare(transform):
        """Return whether the model was compiled."""
        dataset, runtime = build_dataset("demo", identities=8, shots=2, task="infrared"), Runtime.choose("cpu", "fp32")
        model = Plugin(dataset.info, transform)
        table = replace(dataset.test, extras={VIEWPOINT: np.arange(len(dataset.test)) % 3})
        loader = Loader(table, np.minimum(np.arange(len(table)) % 7, 2), model.preprocessing, runtime.device)
        expected = encode_rows(model, loader, runtime)["embedding"]
        monkeypatch.setattr("reidzoo.inference.backends.selection.MIN_IMAGES_TO_COMPILE", 1)
        torch.testing.assert_close(encode_rows(model, loader, runtime)["embedding"], expected, atol=1e-4, rtol=1e-4)
        return "cannot be compiled" not in caplog.text

    return compare


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_untraceable_plugin_runs_in_torch(name, compare_with_torch):
    assert not compare_with_torch(UNTRACEABLE[name])


def test_traceable_plugin_is_compiled_with_cameras_and_modalities(compare_with_torch):
    assert compare_with_torch(lambda colors, batch: colors * batch.camera[:, None] + batch.modality[:, None])
