import re
from functools import cache, partial

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import load_checkpoint, make_sharded_trainer, make_train, save_checkpoint
from purejaxppo.loop.rollout import Collected, collect_rollout
from tests.helpers import all_finite, assert_close, assert_same_bits, keys, tiny_config
from tests.probes import Probe

pytestmark = pytest.mark.devices(4)

COLLECTIVE = r"all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
SHARED = tiny_config(
    Probe(),
    env_params={"match_reward": 1.0, "clock": 1.0, "length": 3},
    num_envs=8,
    total_timesteps=192,
    normalize_obs=True,
    learning_rate=0.03,
)


@pytest.mark.every_python
@pytest.mark.slow
def test_each_seed_matches_its_result_on_one_device(kernel):
    """Five agents, which three devices don't divide."""
    config = tiny_config("Pendulum-v1", total_timesteps=64, normalize_obs=True, kernel=kernel)
    arguments = keys(5), {"learning_rate": jnp.logspace(-4, -2, 5)}, {"g": jnp.linspace(5, 9, 5)}
    spread = jax.jit(make_sharded_trainer(config, devices=3).train)(*arguments)
    assert_close(spread, jax.jit(jax.vmap(make_train(config)))(*arguments), 1e-3, 1e-5)


@pytest.mark.slow
def test_seeds_need_no_communication():
    trainer = make_sharded_trainer(SHARED, devices=4)
    program = jax.jit(trainer.train).lower(keys(8)).compile()
    assert not re.search(COLLECTIVE, program.as_text())
    returns = program(keys(8)).metrics["episode_return"]
    assert [shard.data.shape for shard in returns.addressable_shards] == [(2, 3)] * 4


def the_same_rollout(env, state, policy, key, num_steps):
    """Every replica plays all eight environments with one key, and keeps its own share."""
    share, key = len(state.envs.obs[0]), jax.random.fold_in(jax.random.key(0), state.update_index)
    if share == 8:
        return collect_rollout(env, state, policy, key, num_steps)
    envs, carry = jax.lax.all_gather((state.envs, state.carry), "envs", tiled=True)
    *after, rollout = collect_rollout(
        env, state.replace(envs=envs, carry=carry), policy, key, num_steps
    )

    def own(tree, axis):
        start = share * jax.lax.axis_index("envs")
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, share, axis), tree)

    steps = own(rollout._replace(first_carry=()), 1)
    return Collected(*own(after, 0), steps._replace(first_carry=state.carry))


def the_same_minibatches(key, num_epochs, num_minibatches, size):
    """Every other environment, however many there are."""
    return jnp.tile(jnp.arange(num_minibatches * size).reshape(size, -1).T, (num_epochs, 1))


@pytest.fixture
def the_same_data(monkeypatch):
    monkeypatch.setattr("purejaxppo.algorithms.base.collect_rollout", the_same_rollout)
    monkeypatch.setattr("purejaxppo.core.sgd.minibatch_indices", the_same_minibatches)


@pytest.mark.parametrize(
    "config",
    [
        tiny_config("CartPole-v1", num_envs=8, num_steps=16, total_timesteps=256),
        SHARED.replace(network="gru", total_timesteps=128),
    ],
    ids=["mlp", "gru"],
)
@pytest.mark.slow
def test_an_update_equals_that_of_one_device_on_the_same_data(config, the_same_data):
    config = config.replace(normalize_obs=True, learning_rate=0.03, update_epochs=4)
    arguments = keys(2), {"target_kl": jnp.array([jnp.inf, 1e-3])}
    alone = jax.jit(jax.vmap(make_train(config)))(*arguments)
    shared = jax.jit(make_sharded_trainer(config, devices=4, devices_per_agent=2).train)(*arguments)
    assert_close(shared, alone, 1e-3, 1e-5)
    unlimited, stopped = alone.state.opt_state.steps
    assert 0 < stopped < unlimited == 16
    assert alone.metrics["episodes"].sum(1).all()


@pytest.mark.parametrize("algorithm", ["ppo_penalty", "trpo"])
@pytest.mark.slow
def test_so_does_one_that_measures_its_kl(algorithm, the_same_data):
    config = SHARED.replace(algorithm=algorithm, total_timesteps=64, hidden_sizes=())
    alone = jax.jit(jax.vmap(make_train(config)))(keys(1))
    shared = jax.jit(make_sharded_trainer(config, devices=2, devices_per_agent=2).train)(keys(1))
    assert_close(shared, alone, 1e-2, 1e-4)


@cache
def shared_programs():
    trainer = make_sharded_trainer(SHARED, devices=4, devices_per_agent=2)
    return jax.jit(trainer.init)(keys(2)), jax.jit(partial(trainer.run, num_updates=3)), trainer


def assert_replicas_are_identical(state, metrics):
    whole = (state.params, state.opt_state, state.algorithm_state)
    for leaf in jax.tree.leaves(
        (whole, state.obs_moments, state.return_moments, state.key_data, metrics)
    ):
        for agent in (0, 1):
            copies = [x.data for x in leaf.addressable_shards if x.index[0].start == agent]
            assert len(copies) == 2
            assert_same_bits(*copies)


@pytest.mark.parametrize("algorithm", ["a3c", "reinforce"])
@pytest.mark.slow
def test_replicas_stay_identical_under_other_rollouts(algorithm):
    trainer = make_sharded_trainer(SHARED.replace(algorithm=algorithm), 4, devices_per_agent=2)
    assert_replicas_are_identical(*jax.jit(trainer.train)(keys(2)))


@pytest.mark.slow
@pytest.mark.every_python
def test_replicas_stay_identical_and_play_different_episodes():
    start, run, trainer = shared_programs()
    cues, state = [], start
    for _ in range(8):
        state, metrics = run(state.replace(update_index=start.update_index))
        assert_replicas_are_identical(state, metrics)
        cues.append(state.envs.state.cue)
    first, second = np.split(np.array(cues), 2, axis=-1)
    assert 0.25 < (first != second).mean() < 0.75
    assert metrics["episodes"].sum(1).tolist() == [64, 64]
    stats = jax.jit(partial(trainer.evaluate, num_episodes=16))(state, keys(2))
    assert stats.returns.tolist() == [[4] * 16] * 2


def test_a_nan_in_one_replica_is_skipped_by_both_and_spares_the_other_agent():
    state, run, _ = shared_programs()
    clean = run(state)
    late = state.envs.state.total_steps.at[0, 7].set(100)
    state = state.replace(
        envs=state.envs._replace(state=state.envs.state._replace(total_steps=late)),
        env_params=state.env_params.replace(bad_reward_at=state.env_params.bad_reward_at * -102),
    )
    state, metrics = run(state)
    assert (metrics["skipped_steps"] > 0).tolist() == [[True, False, False], [False] * 3]
    assert all_finite((state.params, state.return_moments))
    assert_replicas_are_identical(state, metrics)
    assert_same_bits(*jax.tree.map(lambda x: x[1], (state.params, clean.state.params)))


def test_a_gradient_step_sends_one_message():
    def messages(jaxpr):
        """For each loop, innermost first, the sums that stand directly in it."""
        for equation in jaxpr.eqns:
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from messages(inner)
                sums = [x.invars[0].aval.size for x in inner.eqns if x.primitive.name == "psum"]
                if sums:
                    yield equation.params["length"], sums

    state, run, _ = shared_programs()
    parameters = sum(leaf[0].size for leaf in jax.tree.leaves(state.params))
    loops = list(messages(run.trace(state).jaxpr.jaxpr))
    assert loops[:2] == loops[2:], "the CPU's shape and the accelerator's send the same"
    (steps, for_a_step), (updates, for_an_update) = loops[:2]
    assert (steps, for_a_step) == (4, [parameters + 5])
    assert (updates, len(for_an_update)) == (3, 13)


@pytest.mark.slow
def test_a_checkpoint_opens_on_another_number_of_devices(tmp_path):
    state, run, _ = shared_programs()
    save_checkpoint(tmp_path, SHARED, state := run(state).state)
    _, opened = load_checkpoint(tmp_path, SHARED)
    assert_same_bits(opened, state)
    trainer = make_sharded_trainer(SHARED, devices=3)
    assert jax.jit(trainer.run, static_argnums=1)(opened, 1).state.update_index.tolist() == [4, 4]


def test_it_lowers_for_accelerators():
    state, run, _ = shared_programs()
    for platform in ("cuda", "tpu"):
        text = run.trace(state).lower(lowering_platforms=(platform,)).as_text()
        assert "all_reduce" in text
        assert "purejaxppo" not in "".join(re.findall(r"custom_call @\S+", text))


@pytest.mark.parametrize(
    ("changes", "layout", "message"),
    [
        ({}, (5, 1), "5 devices are asked for.*jax_num_cpu_devices"),
        ({}, (3, 2), "devices_per_agent=2 does not divide devices=3"),
        ({}, (None, 3), "devices_per_agent=3 does not divide the 4 devices"),
        ({}, (3, 3), "does not divide num_envs=8. The next num_envs that it divides is 9"),
        ({"num_minibatches": 32}, (4, 4), "the 2 samples of a minibatch"),
        ({"num_minibatches": 4, "network": "gru"}, (4, 4), "the 2 sequences of a minibatch"),
    ],
)
def test_layouts_that_dont_fit_are_refused(changes, layout, message):
    with pytest.raises(ValueError, match=message):
        make_sharded_trainer(SHARED.replace(**changes), *layout)


@pytest.mark.parametrize("hparams", [{"gamma": 0.9}, {"gamma": [0.9, 1]}, {"gamma": jnp.ones(3)}])
def test_every_array_needs_the_agents_axis(hparams):
    with pytest.raises(ValueError, match="one entry for each agent"):
        make_sharded_trainer(SHARED, 2).train(keys(2), hparams)
