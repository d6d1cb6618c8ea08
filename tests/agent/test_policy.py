import jax
import numpy as np
import pytest

from purejaxppo import make_trainer
from tests.helpers import assert_close, assert_same_bits, keys, pick, tiny_config

OBS = np.random.default_rng(0).normal(size=(5, 7, 3)).astype("f")


@pytest.fixture(scope="module")
def policy():
    """One of three seeds, with action bounds that its own parameters set."""
    trainer = make_trainer(tiny_config("Pendulum-v1", normalize_obs=True))
    states = jax.jit(jax.vmap(trainer.init))(keys(3), None, {"max_torque": np.array([1, 0.25, 3])})
    return trainer.policy(pick(states, 1))


@pytest.mark.slow
def test_it_takes_one_observation_or_any_batch(policy):
    actions, values = policy.act(OBS), policy.value(OBS)
    assert (actions.shape, values.shape) == ((5, 7, 1), (5, 7))
    assert_close(policy.act(OBS[2, 3].tolist()), actions[2, 3])
    assert_close(policy.value(OBS[2, 3]), values[2, 3])
    assert_close(jax.jit(jax.vmap(jax.vmap(policy.act)))(OBS), actions)


def test_a_key_samples_inside_the_bounds(policy):
    sampled = policy.act(OBS, jax.random.key(0))
    assert (sampled.min(), sampled.max()) == (-0.25, 0.25)
    assert abs(policy.act(OBS)).max() < 0.02
    assert_same_bits(policy.act(OBS, jax.random.PRNGKey(0)), sampled)


def test_step_is_act_with_a_carry(policy):
    action, carry = policy.step(OBS, policy.initial_carry())
    assert_same_bits(action, policy.act(OBS))
    assert carry == policy.initial_carry()


def test_a_wrong_shape_is_named(policy):
    with pytest.raises(ValueError, match=r"shape \(3,\).*got shape \(6,\)"):
        policy.act(np.zeros(6))
