"""Paired differences and their standard errors, against SciPy and closed forms."""

import numpy as np
import pytest
from pytest import approx
from scipy.stats import sem

from stratagem.agent.inference.paired_difference import PairedDifference, compute_replicate_stderr

DIFFERENCES = np.random.default_rng(0).normal(size=(3, 40))


def test_stderr_of_independent_samples_matches_scipy():
    difference = PairedDifference.from_samples(DIFFERENCES)
    assert difference.mean == approx(DIFFERENCES.mean(axis=1))
    assert difference.stderr == approx(sem(DIFFERENCES, axis=1))


def test_running_sums_give_the_same_estimate_as_samples():
    sample_counts = np.full(len(DIFFERENCES), DIFFERENCES.shape[1])
    difference = PairedDifference.from_sums(DIFFERENCES.sum(axis=1), (DIFFERENCES**2).sum(axis=1), sample_counts)
    assert difference.mean == approx(DIFFERENCES.mean(axis=1))
    assert difference.stderr == approx(sem(DIFFERENCES, axis=1))


@pytest.mark.parametrize("repeat_count", [1, 4])
def test_repeats_within_a_cluster_do_not_reduce_the_stderr(repeat_count):
    difference = PairedDifference.from_clustered_samples(np.tile(DIFFERENCES, repeat_count), DIFFERENCES.shape[1])
    assert difference.stderr == approx(sem(DIFFERENCES, axis=1))


def test_noise_common_to_all_alternatives_cancels():
    common_noise = 1000 * np.random.default_rng(1).normal(size=DIFFERENCES.shape[1])
    stderr = compute_replicate_stderr(DIFFERENCES + common_noise, baseline_index=1)
    assert stderr == approx(sem(DIFFERENCES - DIFFERENCES[1], axis=1))


@pytest.mark.parametrize(
    ("stderr", "margin", "expected"), [(0.2, 0.0, True), (0.5, 0.0, False), (0.2, 0.7, False), (np.nan, 0.0, False)]
)
def test_mean_must_exceed_the_margin_beyond_noise(stderr, margin, expected):
    assert PairedDifference(1.0, stderr).exceeds_z_score(2.0, margin) is expected


def test_alternatives_split_into_scalar_differences():
    difference = PairedDifference(np.array([1.0, 2.0]), np.array([0.1, 0.2]))
    assert difference.split_alternatives() == [PairedDifference(1.0, 0.1), PairedDifference(2.0, 0.2)]
