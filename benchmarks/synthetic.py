"""Features with the sizes of the public benchmarks and the spread of a trained model's."""

import numpy as np

# queries, gallery, width, identities, cameras
SIZES = {
    "market1501": (3368, 15913, 512, 750, 6),
    "msmt17": (11659, 82161, 768, 3060, 15),
    "million": (10_000, 1_000_000, 512, 50_000, 15),
}
LATENT_DIM = 64


def generate_clustered_features(size: str, noise: float = 1.0) -> tuple[np.ndarray, ...]:
    """The six positional arguments of `reidzoo.evaluate`.

    Some images are much noisier than others, as real crops are. That matters here: the worse a
    query's worst match, the more gallery items have to be counted.
    """
    queries, gallery, dimension, identities, cameras = SIZES[size]
    random = np.random.default_rng(0)
    centers = random.standard_normal((identities, LATENT_DIM), np.float32)
    projection = random.standard_normal((LATENT_DIM, dimension), np.float32)
    popularity = random.gamma(4, size=identities)

    def sample_split(rows: int) -> tuple[np.ndarray, ...]:
        identity = random.choice(identities, rows, p=popularity / popularity.sum())
        spread = (noise * random.lognormal(0, 0.2, (rows, 1))).astype(np.float32)
        latent = centers[identity] + spread * random.standard_normal((rows, LATENT_DIM), np.float32)
        return latent @ projection, identity, random.integers(cameras, size=rows)

    return tuple(column for pair in zip(sample_split(queries), sample_split(gallery), strict=True) for column in pair)
