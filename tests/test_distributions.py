import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from purejaxppo.distributions import BoxActions, DiscreteActions
from purejaxppo.types import ActorOutput
from tests.helpers import all_finite, assert_close


@pytest.mark.parametrize("scale", [0, 1, 1e4])
def test_the_categorical_agrees_with_distrax(scale):
    rng = np.random.default_rng(0)
    logits, action = scale * rng.normal(size=(4, 6, 5)), rng.integers(5, size=(4, 6))
    actions, actor = DiscreteActions(5, jnp.int32), ActorOutput(jnp.asarray(logits), None)
    reference = distrax.Categorical(logits=logits)
    assert_close(actions.log_prob(actor, action), reference.log_prob(action))
    assert_close(actions.entropy(actor), reference.entropy())
    assert all_finite(jax.grad(lambda actor: actions.entropy(actor).sum())(actor))


def test_discrete_samples_follow_the_probabilities():
    probabilities, actions = np.array([0.1, 0.6, 0.3]), DiscreteActions(3, jnp.int32)
    actor = ActorOutput(jnp.log(probabilities), None)
    samples = actions.sample(actor, actions.noise(jax.random.key(0), (10_000,)))
    assert stats.chisquare(np.bincount(samples), 10_000 * probabilities).pvalue > 1e-3
    assert actions.sample(actor, 0.0) == 1


def test_the_gaussian_agrees_with_scipy():
    mean, std = np.array([0.5, -3.0]), np.array([0.1, 2.0])
    actions = BoxActions(-jnp.ones(2), jnp.ones(2), (2,), jnp.float32)
    actor = ActorOutput(jnp.asarray(mean), jnp.log(std))
    samples = actions.sample(actor, actions.noise(jax.random.key(0), (2000,)))
    reference = stats.multivariate_normal(mean, std**2)
    assert stats.kstest(np.ravel((samples - mean) / std), "norm").pvalue > 1e-3
    assert_close(actions.log_prob(actor, samples), reference.logpdf(samples), atol=1e-5)
    assert_close(actions.entropy(actor), reference.entropy())


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (10, 30, [10, 15, 20, 30, 20]),
        (2, 2, [2, 2, 2, 2, 2]),
        (-np.inf, np.inf, [-9, -0.5, 0, 9, 0]),
        (-3.4e38, 3.4e38, [-9, -0.5, 0, 9, 0]),
        (100, np.inf, [100, 100, 100, 109, 100]),
    ],
)
def test_actions_are_fitted_to_any_bounds(low, high, expected):
    actions = BoxActions(jnp.float32(low), jnp.float32(high), (), jnp.float32)
    sampled = jnp.array([-9, -0.5, 0, 9, np.nan])[:, None]
    np.testing.assert_allclose(actions.to_env(sampled), expected)
