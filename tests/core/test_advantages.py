import jax
import numpy as np
import pytest

from purejaxppo import gae
from purejaxppo.core.advantages import explained_variance
from purejaxppo.loop.estimators import n_step


def slow_gae(rewards, values, next_values, terminated, truncated, gamma, gae_lambda):
    """Each advantage as its own forward sum."""
    advantages = np.zeros(rewards.shape)
    for start, *env in np.ndindex(rewards.shape):
        for time in range(start, len(rewards)):
            at = (time, *env)
            delta = rewards[at] - values[at] + (0 if terminated[at] else gamma * next_values[at])
            advantages[start, *env] += (gamma * gae_lambda) ** (time - start) * delta
            if terminated[at] or truncated[at]:
                break
    return advantages


@pytest.mark.parametrize(
    ("gae_lambda", "expected"),
    [
        (0.0, [1.0, -0.8, 0.6, -0.4]),
        (0.95, [0.4456, -0.5895, 0.2238, -0.4]),
        (1.0, [0.4079, -0.5980, 0.2040, -0.4]),
    ],
)
def test_known_answers(gae_lambda, expected):
    zeros = np.zeros(4)
    advantages = gae([1.0, -0.8, 0.6, -0.4], zeros, zeros, zeros, zeros, 0.99, gae_lambda)
    np.testing.assert_allclose(advantages, expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(1,), (9,), (12, 3), (7, 2, 3)])
def test_matches_a_slow_loop(shape):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        args = (*rng.normal(size=(3, *shape)), *(rng.random((2, *shape)) < 0.2), *rng.random(2))
        np.testing.assert_allclose(jax.jit(gae)(*args), slow_gae(*args), atol=1e-5)


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(0, 1, 1 + 7 * 0.9), (1, 0, 1), (1, 1, 1)]
)
def test_only_a_cut_off_bootstraps(terminated, truncated, target):
    advantages = gae([1, 50], [0, 0], [7, 0], [terminated, 0], [truncated, 0], 0.9, 0.95)
    assert advantages[0] == pytest.approx(target)


def test_n_steps_of_known_residuals():
    zeros, ended = np.zeros(5), [0, 0, 0, 1, 0]
    advantages = n_step([1, 2, 4, 8, 16], zeros, zeros, zeros, ended, 0.5, 3)
    assert advantages.tolist() == [3, 6, 8, 8, 16]


@pytest.mark.parametrize(("steps", "gae_lambda"), [(1, 0), (12, 1), (10**9, 1)])
def test_n_steps_agree_with_gae_at_the_limits(steps, gae_lambda):
    rng = np.random.default_rng(0)
    args = (*rng.normal(size=(3, 12, 9)), *(rng.random((2, 12, 9)) < 0.1), 0.9)
    np.testing.assert_allclose(n_step(*args, steps), slow_gae(*args, gae_lambda), atol=1e-5)


def test_a_nan_stays_in_its_episode():
    advantages = gae([1, 1, np.nan], [0, 0, 0], [0, np.nan, 0], [0, 1, 0], [0, 0, 0], 1.0, 1.0)
    np.testing.assert_array_equal(advantages, [2, 1, np.nan])


def test_shapes_never_broadcast():
    column, row = np.zeros((4, 1)), np.zeros(4)
    with pytest.raises(AssertionError, match="shape"):
        gae(row, column, row, row, row, 0.99, 0.95)


def test_explained_variance():
    targets = np.array([1.0, 2.0, 3.0])
    assert explained_variance(targets + 5, targets) == pytest.approx(1)
    assert explained_variance(0 * targets, targets) == pytest.approx(0)
    assert explained_variance(-targets, targets) == pytest.approx(-3)
    assert np.isnan(explained_variance(targets, np.ones(3)))


def test_a_discount_for_each_step_is_never_spread_over_the_environments():
    ones, never, gamma = np.ones((3, 3)), np.zeros((3, 3), bool), np.array([0, 0.5, 1])
    arguments = ones, 0 * ones, 0 * ones, never, never
    np.testing.assert_allclose(gae(*arguments, gamma[:, None], 1.0), [[1] * 3, [1.5] * 3, [1] * 3])
    with pytest.raises(ValueError, match=r"gamma\[:, None\]"):
        gae(*arguments, gamma, 1.0)
