import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo.core import normalize
from purejaxppo.core.advantages import standardize
from purejaxppo.core.normalize import Moments, initial_moments

update_moments = jax.jit(normalize.update_moments)


@pytest.mark.parametrize("seed", range(10))
def test_running_moments_equal_those_of_all_finite_samples(seed):
    rng = np.random.default_rng(seed)
    batches = rng.normal([0, 1000, -5], [1, 2, 0.01], size=(6, 20, 3)).astype(np.float32)
    batches[rng.random(batches.shape) < 0.1] = rng.choice([np.nan, np.inf, -np.inf])
    moments = initial_moments(jnp.zeros(3))
    for batch in batches:
        moments = update_moments(moments, batch)
    finite = np.ma.masked_invalid(batches.reshape(-1, 3).astype(float))
    np.testing.assert_allclose(moments.mean, finite.mean(0), 1e-5, 1e-6)
    np.testing.assert_allclose(moments.var, finite.var(0), 1e-3)


@pytest.mark.parametrize("bad", [[np.nan, np.nan], [1e30, -1e30]])
def test_an_unusable_batch_changes_nothing(bad):
    before = Moments(jnp.float32(3), jnp.float32(2), jnp.float32(10))
    assert update_moments(before, jnp.array(bad)) == before


def test_outliers_are_compressed_but_stay_apart_and_infinity_is_not_hidden():
    moments = normalize.for_observations(Moments(jnp.float32(10), jnp.float32(4), jnp.float32(1)))
    scaled = normalize.normalize_obs(jnp.array([14, 30, 50, -1e6, 3e38, np.inf]), moments)
    tails = [10 + np.log(11), -10 - np.log(499_996), 10 + np.log(1e30)]
    np.testing.assert_allclose(scaled, [2, 10, *tails, np.nan], 1e-6)


def test_constant_returns_are_not_blown_up():
    assert normalize.reward_scale(Moments(50.0, 0.0, 1.0)) == pytest.approx(5)
    assert normalize.reward_scale(Moments(50.0, 400.0, 1.0)) == pytest.approx(20)


def test_standardize_leaves_a_nan_alone():
    result = standardize(jnp.array([1, 5, np.nan]))
    np.testing.assert_allclose(result, [-1, 1, np.nan], 1e-6)
    np.testing.assert_array_equal(standardize(jnp.full(4, 2.0)), 0)
