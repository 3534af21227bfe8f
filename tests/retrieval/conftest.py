import numpy as np
import pytest

from reidzoo import Extractor, Gallery


@pytest.fixture
def extractor(run):
    """A tiny saved model, run in torch in float32."""
    return Extractor(run, compile=False, precision="fp32")


@pytest.fixture
def gallery(extractor):
    """An empty gallery."""
    pytest.importorskip("faiss")
    return Gallery(extractor)


@pytest.fixture
def make_features():
    """A factory for unit-length features that lie around 500 cluster centers."""

    def make(row_count, dim, seed=0):
        centers, rng = np.random.default_rng(9).standard_normal((500, dim)), np.random.default_rng(seed)
        rows = centers[rng.integers(500, size=row_count)] + 0.7 * rng.standard_normal((row_count, dim))
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    return make
