"""What `make_train` and `Trainer` promise about their results, under every transformation."""

from functools import cache, partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import make_train, make_trainer
from tests.helpers import (
    assert_close,
    assert_programs_agree,
    assert_same_bits,
    keys,
    pick,
    tiny_config,
)
from tests.probes import Probe

pytestmark = pytest.mark.every_python

CONFIG = tiny_config(
    "Pendulum-v1",
    env_params={"max_steps_in_episode": 12},
    total_timesteps=320,
    normalize_obs=True,
    normalize_reward=True,
    learning_rate=0.01,
)
KEY = jax.random.key(0)
METRICS = """episode_return episode_length episodes approx_kl clip_fraction entropy policy_loss
value_loss explained_variance grad_norm learning_rate skipped_steps spikes"""


@pytest.fixture(scope="module")
def trainer():
    return make_trainer(CONFIG)


@pytest.fixture(scope="module")
def start(trainer):
    return jax.jit(trainer.init)(KEY)


@pytest.fixture(scope="module")
def run_five(trainer):
    return jax.jit(partial(trainer.run, num_updates=5))


@cache
def solo_train():
    return jax.jit(make_train(CONFIG))


def solo(key=KEY, learning_rate=CONFIG.learning_rate, gravity=10.0):
    return solo_train()(
        key, {"learning_rate": np.float32(learning_rate)}, {"g": np.float32(gravity)}
    )


@pytest.mark.slow
def test_every_metric_has_one_number_per_update():
    shapes = {name: value.shape for name, value in solo().metrics.items()}
    assert shapes == dict.fromkeys(METRICS.split(), (10,))


@pytest.mark.default_compiler
def test_chunks_give_the_bits_of_one_call(start, run_five):
    first = run_five(start)
    second = run_five(jax.tree.map(np.asarray, first.state))  # as after a restart
    assert_programs_agree(second.state, solo().state)
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), first.metrics, second.metrics)
    assert_programs_agree(joined, solo().metrics)


def test_the_rate_falls_to_zero_and_stays_there(run_five):
    state, metrics = solo()
    assert_close(metrics["learning_rate"], 0.001 * np.arange(10, 0, -1))
    later = run_five(state)
    assert not later.metrics["learning_rate"].any()
    assert_same_bits(later.state.params, state.params)


def test_the_ratio_is_one_before_the_first_step():
    metrics = solo(learning_rate=0).metrics
    assert metrics["approx_kl"].max() < 1e-10
    assert not metrics["clip_fraction"].any()


def test_a_rate_that_is_not_finite_skips_every_step(start):
    state, metrics = solo(learning_rate=np.nan)
    np.testing.assert_array_equal(metrics["skipped_steps"], 4)
    assert_same_bits(state.params, start.params)


@pytest.mark.slow
def test_nested_sweeps_trace_once_and_match_solo_runs():
    rates, gravities = jnp.array([1e-4, 1e-3, 1e-2]), jnp.array([10.0, 2.0])
    train = chex.assert_max_traces(make_train(CONFIG), n=1)
    over_seeds_and_params = jax.vmap(train, (0, None, 0))
    sweep = jax.jit(jax.vmap(over_seeds_and_params, (None, 0, None)))
    sweep(keys(2), {"learning_rate": 2 * rates}, {"g": gravities})
    out = sweep(keys(2), {"learning_rate": rates}, {"g": gravities})
    for i, j in np.ndindex(3, 2):
        expected = solo(keys(2)[j], rates[i], gravities[j]).metrics
        assert_close(pick(out.metrics, i, j, slice(2)), pick(expected, slice(2)), 1e-3, 1e-5)
    assert len(np.unique(out.metrics["value_loss"][..., 1])) == 6


def test_overrides_stay_in_the_state():
    state = solo(learning_rate=0.5, gravity=3).state
    assert (state.hparams["learning_rate"], state.env_params.g) == (0.5, 3)
    assert state.env_params.max_steps_in_episode == 12


def test_hparams_can_be_replaced_between_runs(start, run_five):
    state = start.replace(hparams={**start.hparams, "learning_rate": jnp.float32(0)})
    assert_same_bits(run_five(state).state.params, start.params)


def test_training_can_start_from_a_policy(trainer):
    policy = trainer.policy(solo().state)
    state = jax.jit(trainer.init)(jax.random.key(1), policy=policy)
    assert_same_bits(trainer.policy(state), policy)
    assert state.update_index == 0
    other = make_trainer(CONFIG.replace(hidden_sizes=(5,)))
    with pytest.raises(ValueError, match=r"policy has network.*\(8,\).*\(5,\)"):
        jax.eval_shape(other.init, KEY, policy=policy)


@pytest.mark.slow
def test_it_works_in_64_bit_mode():
    with jax.enable_x64():
        out = jax.jit(make_train(CONFIG))(jax.random.PRNGKey(0))
    assert np.isfinite(out.metrics["episode_return"][-1])
    assert not out.metrics["skipped_steps"].any()


@pytest.mark.slow
def test_a_meta_gradient_matches_finite_differences(kernel):
    env_params = {"terminates": False, "clock": 1.0}
    train = make_train(
        tiny_config(Probe(), env_params=env_params, total_timesteps=64, kernel=kernel)
    )

    def last_loss(rate):
        return train(KEY, {"learning_rate": rate}).metrics["value_loss"][-1]

    loss_and_slope = jax.jit(jax.value_and_grad(last_loss))
    difference = (loss_and_slope(0.0101)[0] - loss_and_slope(0.0099)[0]) / 0.0002
    assert loss_and_slope(0.01)[1] == pytest.approx(float(difference), rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hparams": {"learning_rat": 1}}, "Did you mean 'learning_rate'"),
        ({"hparams": {"num_envs": 1}}, "'num_envs'.*static"),
        ({"hparams": {"gamma": 2}}, "gamma=2"),
        ({"hparams": {"gamma": np.ones(3)}}, "vmap"),
        ({"hparams": 0.1}, "must be a dict"),
        ({"env_params": {"g": np.ones(3)}}, "vmap"),
    ],
)
def test_bad_overrides_are_refused(trainer, arguments, message):
    with pytest.raises(ValueError, match=message):
        trainer.init(KEY, **arguments)


def test_misuse_of_run_is_explained(trainer, start):
    with pytest.raises(ValueError, match="static_argnames='num_updates'"):
        jax.jit(trainer.run)(start, 3)
    with pytest.raises(ValueError, match="num_updates=-1"):
        trainer.run(start, -1)
    with pytest.raises(ValueError, match=r"batch of agents.*vmap"):
        trainer.run(jax.tree.map(lambda x: np.stack([x, x]), start), 1)
    with pytest.raises(ValueError, match=r"result\.state"):
        trainer.run(solo(), 1)


def test_a_state_that_does_not_fit_is_refused(trainer, start):
    with pytest.raises(ValueError, match=r"num_envs=4, but the config has 8.*policy="):
        make_trainer(CONFIG.replace(num_envs=8)).run(start, 1)
    with pytest.raises(ValueError, match="hparams lacks gamma"):
        trainer.run(start.replace(hparams={"learning_rate": 0.1}), 1)


def test_a_fresh_state_shares_no_buffer_so_it_can_be_donated():
    trainer = make_trainer(tiny_config(Probe()))
    policy = trainer.policy(jax.jit(trainer.init)(KEY))
    leaves = jax.tree.leaves((trainer.init(KEY, policy=policy), policy))
    assert len({leaf.unsafe_buffer_pointer() for leaf in leaves}) == len(leaves)
