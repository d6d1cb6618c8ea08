import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from purejaxppo.agent.distributions import BoxActions, DiscreteActions, MultiDiscreteActions, masked
from purejaxppo.core.types import ActorOutput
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


def test_multi_discrete_parts_are_independent():
    actions = MultiDiscreteActions((DiscreteActions(2, jnp.int32), DiscreteActions(5, jnp.int32)))
    uniform = ActorOutput(jnp.zeros(7), None)
    assert actions.entropy(uniform) == pytest.approx(np.log(10))
    assert all_finite(jax.grad(actions.entropy)(uniform))

    first, second = np.array([0.3, 0.7]), np.array([0.1, 0.1, 0.4, 0.2, 0.2])
    actor = ActorOutput(jnp.log(np.hstack([first, second])), None)
    samples = actions.sample(actor, actions.noise(jax.random.key(0), (10_000,)))
    rows, columns = actions.to_env(samples)
    joint = np.outer(first, second)
    assert stats.chisquare(np.bincount(5 * rows + columns), 10_000 * joint.ravel()).pvalue > 1e-3
    assert_close(actions.log_prob(actor, samples[0]), np.log(joint[rows[0], columns[0]]))


def test_a_mask_leaves_the_distribution_over_the_legal_actions():
    actions, logits = DiscreteActions(4, jnp.int32), jnp.log(jnp.array([1.0, 1e30, 3.0, 5.0]))
    actor = ActorOutput(masked(logits, jnp.array([True, False, True, False])), None)
    assert_close(actions.log_prob(actor, jnp.int32(2)), np.log(0.75))
    assert_close(actions.entropy(actor), stats.entropy([0.25, 0.75]))
    assert set(actions.sample(actor, actions.noise(jax.random.key(0), (999,))).tolist()) == {0, 2}


def test_no_legal_action_gives_no_nan_and_teaches_nothing():
    actions = DiscreteActions(3, jnp.int32)

    def terms(logits):
        actor = ActorOutput(masked(logits, jnp.zeros(3, bool)), None)
        return actions.entropy(actor) + 2 * actions.log_prob(actor, actions.sample(actor, 0.0))

    value, gradient = jax.value_and_grad(terms)(jnp.arange(3.0))
    assert value == pytest.approx(-np.log(3))
    assert not gradient.any()


@pytest.mark.parametrize(("mean", "std"), [(0.0, 1.0), (0.7, 0.2), (-3.0, 1.5)])
def test_the_squashed_density_and_entropy_match_integrals(mean, std):
    actions = BoxActions(-jnp.ones(1), jnp.ones(1), (1,), jnp.float32, squashed=True)
    actor = ActorOutput(jnp.full(1, mean), jnp.log(jnp.full(1, std)))
    edges = np.linspace(mean - 7 * std, mean + 7 * std, 4001)
    log_probs = np.asarray(actions.log_prob(actor, (edges[1:, None] + edges[:-1, None]) / 2))
    masses = np.exp(log_probs) * np.diff(np.tanh(edges))
    assert masses.sum() == pytest.approx(1, abs=1e-3)
    assert actions.entropy(actor) == pytest.approx(-(masses * log_probs).sum(), abs=3e-3)


def test_squashing_saturates_without_nan_and_spares_unbounded_dimensions():
    actions = BoxActions(jnp.array([0, -jnp.inf]), jnp.array([4, jnp.inf]), (2,), "float32", True)
    assert_close(actions.to_env(jnp.array([0.5, 5.0])), np.array([2 + 2 * np.tanh(0.5), 5]))
    far = jnp.full(2, 80.0)

    def terms(actor):
        return actions.log_prob(actor, far) + actions.entropy(actor)

    assert all_finite(jax.value_and_grad(terms)(ActorOutput(far, jnp.zeros(2))))
