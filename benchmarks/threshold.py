"""Calibrate on half of Market-1501's test identities, then measure the false-match rate on the other half."""

import argparse
import sys
from dataclasses import replace

import numpy as np
from harness import Targets

from reidzoo import Extractor, build_dataset, calibrate
from reidzoo.core.samples import Dataset, Trial

RATES = (0.01, 0.05)


def split_identities(market: Dataset, seed: int) -> list[Dataset]:
    """Without the distractors, which have no identity to be divided by."""
    test, trial = market.test, market.protocols[0].trials[0]
    people = np.random.default_rng(seed).permutation(np.unique(test.identity[trial.query]))
    sides = (
        [rows[np.isin(test.identity[rows], half)] for rows in (trial.query, trial.gallery)]
        for half in np.split(people, 2)
    )
    return [replace(market, protocols=[replace(market.protocols[0], trials=[Trial(*side)])]) for side in sides]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market", help="the directory that holds bounding_box_train")
    parser.add_argument("weights")
    parser.add_argument("--seed", type=int, default=0)
    arguments, targets = parser.parse_args(), Targets()
    market, extractor = build_dataset("market1501", arguments.market), Extractor(arguments.weights)
    features, identity, datasets = (
        extractor(market.test.source),
        market.test.identity,
        split_identities(market, arguments.seed),
    )

    def measure_false_match_rate(half: Dataset, score: float, one_per_identity: bool) -> tuple[float, float]:
        """The mean of the identities' rates, and its standard error. A query's own identity is out of the gallery."""
        trial = half.protocols[0].trials[0]
        queries, gallery = np.concatenate([trial.query, trial.gallery]), trial.gallery
        gallery = gallery[np.unique(identity[gallery], return_index=True)[1]] if one_per_identity else gallery
        is_impostor = identity[queries, None] != identity[gallery]
        hit = ((features[queries] @ features[gallery].T > score) & is_impostor).any(1)
        identity_indices = np.unique(identity[queries], return_inverse=True)[1]
        rates = np.bincount(identity_indices, hit) / np.bincount(identity_indices)
        return rates.mean(), rates.std() / len(rates) ** 0.5

    gallery_size = len(datasets[1].protocols[0].trials[0].gallery)
    for rate in RATES:
        for size, images_each in ((gallery_size, 25), (375, 1), (gallery_size, 1)):
            (calibration,) = calibrate(extractor, datasets[0], rate, images_each=images_each, store=False).values()
            score = calibration.threshold(size).score
            (_, calibration_error), (actual_rate, error) = (
                measure_false_match_rate(half, score, size < gallery_size) for half in datasets
            )
            error, suffix = (
                np.hypot(calibration_error, error),
                f", true matches {calibration.true_match_rate:.0%}" * (size == gallery_size),
            )
            print(
                f"  {rate:.0%} of {size:,}, {images_each} each: {score:.3f}, {actual_rate:.2%} +- {error:.2%}{suffix}"
            )
            is_conservative = size == gallery_size and images_each == 1  # the rate may then be below the target
            targets.check(
                "standard errors off",
                (actual_rate - rate if is_conservative else abs(actual_rate - rate)) / error,
                -np.inf,
                2,
            )
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
