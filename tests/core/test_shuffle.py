import jax
import numpy as np
import pytest
from scipy.stats import chisquare

from purejaxppo.core.sgd import minibatch_indices
from tests.helpers import keys


def draw(count, *shape):
    return np.asarray(jax.jit(jax.vmap(lambda key: minibatch_indices(key, *shape)))(keys(count)))


@pytest.mark.parametrize(("minibatches", "size"), [(1, 1), (1, 7), (7, 1), (5, 13), (16, 4096)])
def test_an_epoch_has_each_sample_once(minibatches, size):
    for epoch in draw(4, 3, minibatches, size).reshape(12, -1):
        np.testing.assert_array_equal(np.sort(epoch), np.arange(minibatches * size))


@pytest.mark.parametrize("other", [1, 4, 32, 127])
def test_two_samples_land_independently(other):
    minibatch_of = np.argsort(draw(8000, 1, 4, 32).reshape(-1, 128)) // 32
    counts = np.bincount(4 * minibatch_of[:, 0] + minibatch_of[:, other], minlength=16)
    # As under a true shuffle, one of the 32 places beside a sample is its own.
    expected = (32 - np.eye(4)).ravel() / (4 * 127) * 8000
    assert chisquare(counts, expected).pvalue > 1e-3


@pytest.mark.parametrize("minibatches", [61, 64])
def test_minibatches_of_one_sample_are_not_in_time_order(minibatches):
    gaps = np.diff(draw(50, 1, minibatches, 1)[..., 0]) % minibatches
    assert np.mean(gaps == 1) < 0.05


def test_epochs_differ():
    first, second = draw(1, 2, 2, 64).reshape(2, 2, 64)
    assert 16 < len(np.intersect1d(first[0], second[0])) < 48
