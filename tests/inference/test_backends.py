"""Which backend is selected, and that a backend needs no torch model."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reidzoo import Extractor, Gallery, ReidError
from reidzoo.core.batch import Preprocessing
from reidzoo.core.samples import UNKNOWN, SampleTable
from reidzoo.inference.backends.base import BackendOptions, ModelMetadata, PerImageBackend
from reidzoo.inference.backends.openvino_backend import OpenVinoBackend
from reidzoo.inference.backends.selection import MIN_IMAGES_TO_COMPILE, select_backend
from reidzoo.inference.backends.torch_backend import TorchBackend
from reidzoo.inference.encoding import run_backend
from reidzoo.loading.loader import Loader
from reidzoo.runtime.devices import Runtime
from reidzoo.zoo.weights import Weights

MATRIX = np.random.default_rng(0).standard_normal((8 * 4 * 3, 5), np.float32)


class ProjectionBackend(PerImageBackend):
    """Multiplies the pixels by the matrix in a `.npy` file."""

    def __init__(self, source):
        if not isinstance(source, Weights):
            source = Weights(
                {"name": "projection", "image_size": [8, 4]}, {"matrix": np.load(source)}, file=Path(source)
            )
        super().__init__(source, ModelMetadata((8, 4), "bilinear", embedding_dim=5))

    def embed_image(self, pixels, modality, camera, is_only_image):
        return pixels.ravel() @ self.weights.state["matrix"]


def project_files(paths, flip=False):
    pixels = np.stack([Image.open(path).resize((4, 8), Image.Resampling.BILINEAR) for path in paths]).astype(float)
    return ((pixels + pixels[:, :, ::-1]) / 2 if flip else pixels).reshape(len(paths), -1) @ MATRIX


@pytest.fixture
def projection_file(monkeypatch):
    """Adds the branch that `select_backend` would need."""

    def select_projection_backend(source, options):
        is_projection = source.model["name"] == "projection" if isinstance(source, Weights) else source.endswith(".npy")
        return ProjectionBackend(source) if is_projection else select_backend(source, options)

    monkeypatch.setattr("reidzoo.inference.extractor.select_backend", select_projection_backend)
    np.save("matrix.npy", MATRIX)
    return "matrix.npy"


def test_backend_without_torch_model_serves_extractor_and_gallery(projection_file, crops):
    expected = project_files(crops)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    extractor = Extractor(projection_file)
    np.testing.assert_allclose(extractor(crops), expected, atol=1e-5)
    (outputs,) = extractor.iter_outputs(crops)
    np.testing.assert_allclose(extractor.compute_scores(outputs, outputs), expected @ expected.T, atol=1e-5)
    with pytest.raises(ReidError, match="projection cannot read text"):
        extractor(text="red")

    pytest.importorskip("faiss")
    gallery = Gallery(extractor)
    gallery.add(crops)
    gallery.save("crops.gallery")
    Path(projection_file).unlink()
    matches = Gallery.open("crops.gallery").search(crops[3], top=12)
    assert [match.path for match in matches] == [crops[index] for index in np.argsort(-expected @ expected[3])]


def test_backend_without_torch_model_serves_evaluation(projection_file, crops):
    runtime, rows = Runtime.choose("cpu", "fp32"), np.array([1, 4, 5, 11])
    table = SampleTable.from_images((path, 0, None) for path in crops)
    preprocessing = Preprocessing((8, 4), "bilinear", (0, 0, 0), (1, 1, 1))
    loader = Loader(table, np.full(len(crops), UNKNOWN), preprocessing, runtime.device)
    outputs = run_backend(ProjectionBackend(projection_file), loader, rows, 3, True, runtime)
    np.testing.assert_allclose(outputs["embedding"], project_files(crops, flip=True)[rows], atol=1e-2)


def test_openvino_is_selected_only_where_compiling_saves_time(made, run, monkeypatch):
    def get_backend_type(source, **options):
        return type(select_backend(source, BackendOptions("cpu", "fp32", **options)))

    model = made()
    assert get_backend_type(model) is OpenVinoBackend
    assert get_backend_type(model, compile=False) is TorchBackend
    assert get_backend_type(made("gna_rnn")) is TorchBackend
    assert get_backend_type(model, expected_images=MIN_IMAGES_TO_COMPILE - 1) is TorchBackend
    assert get_backend_type(model, expected_images=MIN_IMAGES_TO_COMPILE) is OpenVinoBackend
    assert get_backend_type(run, expected_images=1) is OpenVinoBackend  # later processes gain from the cache
    monkeypatch.setattr("reidzoo.inference.backends.torch_backend.is_faster_compiled", lambda model: False)
    assert get_backend_type(model, expected_images=MIN_IMAGES_TO_COMPILE) is TorchBackend
