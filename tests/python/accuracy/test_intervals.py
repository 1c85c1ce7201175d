"""The 95% intervals hold the true value about as often as they claim."""

import numpy as np
import pytest
import torch

from jitquant._judging.intervals import Ratio, samples_needed
from jitquant._judging.segmentation import Masks

TRIALS = 400


def share(hits, totals):
    ratio = Ratio()
    ratio.add(torch.arange(len(hits)), torch.as_tensor(hits), torch.as_tensor(totals))
    return ratio.share()


def coverage(true, scores):
    return np.mean([score.interval[0] <= true <= score.interval[1] for score in scores])


@pytest.mark.parametrize(
    ("true", "samples", "size", "correlation"),
    [
        (0.9, 40, 1, 0),
        (0.6, 300, 1, 0),
        (0.99, 500, 1, 0),
        (0.95, 30, 50, 0),
        (0.95, 30, 50, 0.1),
        (0.9, 8, 100, 0.05),
        (0.97, 60, 30, 0.4),
        (0.9, 300, 20, 0.3),
        (0.9, 50, 20, 0.999),
    ],
)
def test_a_share_is_in_its_interval(true, samples, size, correlation):
    """Each sample has a rate of its own, from a beta distribution with this intraclass correlation."""
    random = np.random.default_rng(0)

    def trial():
        totals = random.integers((size + 1) // 2, size * 3 // 2 + 1, samples)
        weight = 1 / correlation - 1 if correlation else 1e9
        return share(
            random.binomial(totals, random.beta(true * weight, (1 - true) * weight, samples)), totals
        )

    assert 0.92 <= coverage(true, [trial() for _ in range(TRIALS)]) <= 0.99


def test_a_mean_iou_is_in_its_interval():
    def masks(count):
        want = torch.randint(3, (count, 200))
        is_wrong = torch.rand(count, 200) < 0.2 * torch.rand(count, 1)
        found = Masks()
        found.add(want, (want + is_wrong) % 3, torch.arange(count)[:, None])
        return found.scores()["mean_iou"]

    assert 0.92 <= coverage(0.9 / 1.1, [masks(24) for _ in range(TRIALS)]) <= 0.99


def test_without_a_miss_each_sample_counts_once():
    assert share([500] * 6, [500] * 6).interval == pytest.approx(share([1] * 6, [1] * 6).interval)
    assert share([1] * 6, [1] * 6).interval == pytest.approx((0.61, 1), abs=0.01)


@pytest.mark.parametrize(("misses", "target"), [(0, 0.99), (2, 0.9)])
def test_the_samples_that_are_said_to_be_needed_suffice(misses, target):
    def of(count):
        return share(np.arange(count) >= round(count * misses / 40), np.ones(count))

    needed = samples_needed(of(40), target, is_share=True)
    assert of(round(0.7 * needed)).interval[0] < target <= of(round(1.1 * needed)).interval[0]
