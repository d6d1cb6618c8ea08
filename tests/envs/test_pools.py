"""Pools of starts. The toy task has a reset that settles, and each start says how it was made."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.meshes import stand_in_meshes
from purejaxppo import (
    Range,
    load_checkpoint,
    make_pbt,
    make_sharded_trainer,
    make_train,
    make_trainer,
    rewards,
    save_checkpoint,
)
from purejaxppo.envs import make_env
from purejaxppo.envs.pools import DrawnPool, KeptPool
from purejaxppo.envs.protocol import Traits
from purejaxppo.envs.randomized import Randomizer
from purejaxppo.envs.settling import SlicedReset
from purejaxppo.util.platforms import tracing_for
from tests.helpers import (
    assert_close,
    assert_same_bits,
    keys,
    recorded_updates,
    recording_trainer,
    tiny_config,
)
from tests.lowered import host_waits
from tests.probes import box, discrete

SETTLING_STEPS = 3


class Params(NamedTuple):
    max_steps_in_episode: int = 4
    height: float = 1.0


class Settling:
    """It shows the time, a whole number that names the start, and that number after settling."""

    auto_reset = False
    default_params = Params()

    def __init__(self, pool, reads_height=False, height=1.0):
        self.pool, self.reads_height, self.height = pool, reads_height, height

    def observation_space(self, params):
        return box(0, 2**21, (3,))

    def action_space(self, params):
        return discrete(2)

    @partial(jax.jit, static_argnums=0)
    def reset(self, key, params):
        name = 1.0 * jax.random.randint(key, (), 0, 2**20)
        height = params.height if self.reads_height else self.height

        def settle(carry, _):
            return (carry[0] + height, carry[0]), None

        (settled, _), _ = jax.lax.scan(settle, (name, name), length=SETTLING_STEPS)
        return (jnp.array([0, name, settled]),) * 2

    def step(self, key, state, action, params):
        obs = state.at[0].add(1)
        return obs, obs, 1.0 * (obs[1] % 997), False, obs[0] >= params.max_steps_in_episode, {}


@pytest.fixture(autouse=True)
def toy_is_a_suites_task(monkeypatch):
    def traits_of(env):
        return Traits(has_costly_reset=True, pool=env.pool)

    monkeypatch.setattr("purejaxppo.envs.suites.traits_of", traits_of)


def toy_config(pool, **changes):
    settings = {"env_kwargs": {"pool": pool}, "kernel": "xla", "anneal_lr": False} | changes
    return tiny_config(f"{__name__}:Settling", **settings)


def starts_in(obs, height=1.0):
    """The names of the starts in observations `[..., 3]`, each checked to be fully settled."""
    obs = np.asarray(obs)
    np.testing.assert_array_equal(obs[..., 2] - obs[..., 1], SETTLING_STEPS * height)
    return obs[obs[..., 0] == 0, 1]


def observed(config, num_updates, **overrides):
    trainer = recording_trainer(config)
    train = jax.jit(lambda key: trainer.run(trainer.init(key, **overrides), num_updates))
    return train(jax.random.key(0)).metrics["rollout"].obs[0]


def test_slices_give_the_whole_reset_and_carry_only_what_the_loop_reads():
    env, key, params = Settling(None), jax.random.key(3), Params()
    reset = SlicedReset(env.reset, key, params)
    carry, advance = reset.empty_carry(), jax.jit(partial(reset.advance, key, params, steps=1))
    assert (reset.length, reset.reads_params, len(carry)) == (SETTLING_STEPS, False, 1)
    for index in range(SETTLING_STEPS):
        found, carry = advance(carry, index == 0)
    assert_same_bits(found, env.reset(key, params))


@pytest.mark.slow
def test_kept_starts_are_replaced_in_turn_by_true_draws():
    """Each half of the environments has its turn for three updates, so a start serves for six."""
    obs = observed(toy_config("kept"), 13)
    assert len(set(starts_in(obs))) == 4 + 8
    names = np.asarray(obs[:, 4, :, 1])  # of each update's second episode
    for env in range(4):
        changes = np.flatnonzero(np.diff(names[:, env])) + 1
        assert changes.tolist() == ([3, 9] if env < 2 else [6, 12])


@pytest.mark.slow
@pytest.mark.parametrize(("lifetime", "updates"), [(5, 1), (8 * 5, 2), (8 * 6, 6)])
def test_no_kept_start_outlives_the_lifetime_or_else_one_rollout(lifetime, updates):
    obs = observed(toy_config("kept", start_lifetime=lifetime), 13)
    starts_in(obs)
    _, served = np.unique(obs[:, 4, :, 1], return_counts=True)
    assert served.max() == updates


@pytest.mark.slow
def test_a_drawn_pool_repeats_no_start_until_more_episodes_end_than_it_has():
    config = toy_config("drawn")
    assert len(set(starts_in(observed(config, 5)))) == 4 * 2 * 5
    # The pool is sized for the config's limit, which is four times this one.
    obs = observed(config, 1, env_params={"max_steps_in_episode": 1})
    assert len(set(starts_in(obs))) == 4 + 4 * 2


@pytest.mark.parametrize("pool", ["kept", "drawn"])
@pytest.mark.slow
def test_variants_and_chunks_agree_and_the_host_never_waits(pool):
    trainer = make_trainer(toy_config(pool, stagger_resets=True, num_steps=2))
    start = jax.jit(jax.vmap(trainer.init))(keys(2))
    whole = jax.vmap(lambda state: trainer.run(state, 7).state)
    assert not host_waits(jax.jit(whole).trace(start))
    one, chunked = jax.jit(jax.vmap(lambda state: trainer.run(state, 1).state)), start
    for _ in range(7):
        chunked = one(chunked)
    assert_same_bits(jax.jit(tracing_for("gpu")(whole))(start).envs, chunked.envs)
    starts_in(chunked.envs.obs[0])
    assert len(np.unique(chunked.envs.obs[0][..., 1])) == 2 * 4


@pytest.mark.parametrize("pool", ["kept", "drawn"])
@pytest.mark.slow
def test_a_start_follows_the_params_that_its_reset_reads(pool):
    trainer = recording_trainer(toy_config(pool, env_kwargs={"pool": pool, "reads_height": True}))
    assert isinstance(trainer.setup.pool, DrawnPool)
    state = jax.jit(trainer.init)(jax.random.key(0)).replace(env_params={"height": 5.0})
    obs = jax.jit(partial(trainer.run, num_updates=1))(state).metrics["rollout"].obs[0]
    starts_in(obs[0, :4], height=1)
    starts_in(obs[0, 4:], height=5)


@pytest.mark.slow
def test_a_kept_start_is_played_under_the_params_that_were_drawn_for_it(monkeypatch):
    class AsPlaygrounds(Randomizer):
        """Unlike a user's ranges or function, it reads none of the params."""

        names = ("height",)

        def draw(self, key, params):
            return {"height": 1.0 * jax.random.randint(key, (), 1, 1000)}

    config = toy_config("kept", env_kwargs={"pool": "kept", "reads_height": True})
    config = config.replace(randomize={"height": Range(1, 2)})
    assert isinstance(make_trainer(config).setup.pool, DrawnPool)
    monkeypatch.setattr("purejaxppo.envs.make._randomizer", lambda *_: AsPlaygrounds())
    first, *_, last = (update.state.envs for update in recorded_updates(config, 7))
    assert last.pool is not None
    starts_in(last.obs[0], height=last.state.drawn["height"])
    assert (first.state.drawn["height"] != last.state.drawn["height"]).all()


@pytest.mark.parametrize("algorithm", ["a3c", "reinforce"])
@pytest.mark.slow
def test_other_algorithms_keep_and_refresh_the_pool(algorithm):
    config = toy_config("kept", algorithm=algorithm, num_envs=16, update_epochs=1)
    trainer = make_trainer(config.replace(num_minibatches=1))
    start = jax.jit(trainer.init)(jax.random.key(0))
    end = jax.jit(partial(trainer.run, num_updates=12))(start).state
    assert len({*starts_in(start.envs.obs[0]), *starts_in(end.envs.pool.ready.obs[0])}) == 2 * 16


@pytest.mark.devices(2)
@pytest.mark.parametrize("pool", ["kept", "drawn"])
@pytest.mark.slow
def test_an_agents_devices_draw_different_starts(pool):
    config = toy_config(pool, total_timesteps=32 * 7)
    trainer = make_sharded_trainer(config, devices=2, devices_per_agent=2)
    first, last = jax.jit(trainer.init)(keys(1)), jax.jit(trainer.train)(keys(1)).state
    assert len({*starts_in(first.envs.obs[0]), *starts_in(last.envs.obs[0])}) == 2 * 4


def test_a_population_keeps_a_pool_for_each_member():
    pbt = make_pbt(toy_config("kept"), {"gamma": Range(0.9, 1)}, population=3)
    assert jax.eval_shape(pbt, jax.random.key(0)).state.envs.pool.progress.shape == (3, 4)


@pytest.mark.slow
def test_evaluation_and_recording_draw_afresh():
    config = toy_config("kept")
    trainer = make_trainer(config)
    state = jax.jit(trainer.init)(jax.random.key(0))
    assert len(set(trainer.evaluate(state, jax.random.key(1), 12).returns.tolist())) == 12
    played = rewards.record(config, trainer.policy(state), jax.random.key(1), num_episodes=12)
    assert len({*starts_in(played.obs), *starts_in(state.envs.obs[0])}) == 12 + 4


@pytest.mark.slow
def test_a_checkpoint_keeps_a_pool_and_one_without_it_gets_one(tmp_path):
    config = toy_config("kept", total_timesteps=64)
    state, given = jax.jit(jax.vmap(make_train(config)))(keys(2)).state, {"env": config.env}
    save_checkpoint(tmp_path, config, state)
    assert_same_bits(load_checkpoint(tmp_path, given)[1], state)

    without_pool = state.replace(envs=state.envs._replace(pool=None))  # as in formats 1 and 2
    save_checkpoint(tmp_path, config, without_pool)
    loaded = load_checkpoint(tmp_path, given)[1]
    assert_same_bits(loaded.replace(envs=loaded.envs._replace(pool=None)), without_pool)
    assert jax.eval_shape(lambda: loaded) == jax.eval_shape(lambda: state)
    assert len({*starts_in(loaded.envs.pool.ready.obs[0]), *starts_in(state.envs.obs[0])}) == 16


@pytest.mark.slow
def test_starts_that_were_kept_under_other_env_kwargs_are_drawn_again(tmp_path):
    config = toy_config("kept")
    higher = config.replace(env_kwargs={"pool": "kept", "height": 2.0})
    state = jax.jit(make_trainer(config).init)(jax.random.key(0))
    after = jax.jit(partial(make_trainer(higher).run, num_updates=1))(state).state
    starts_in(after.envs.obs[0], height=2)
    save_checkpoint(tmp_path, config, state)
    starts_in(load_checkpoint(tmp_path, higher)[1].envs.pool.ready.obs[0], height=2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.slow
def test_only_playgrounds_own_robots_and_settling_tasks_have_a_pool():
    from purejaxppo.envs.suites.playground import _traits, build

    expected = {"Go1JoystickFlatTerrain": "drawn", "Go1Getup": "kept", "CartpoleBalance": None}
    with stand_in_meshes():
        for name, pool in expected.items():
            env = build(name)
            assert _traits(env).pool == pool
            env.__class__ = type("Mine", (type(env),), {"__module__": __name__})
            assert _traits(env).pool is None


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.slow
def test_cheetahs_slices_give_its_own_reset():
    env = make_env("playground/CheetahRun")
    pool, params = KeptPool(env, num_steps=32 * 100, source=""), env.params(None)
    assert env.traits.pool == "kept"
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(env.reset, keys(1), params))
    refresh, kept = jax.jit(pool.refreshed), pool.stored(blank)
    for index in range(2):
        kept = refresh(kept, params, jax.random.key(index), index)
    own = jax.jit(env.env.env.reset)(kept.key_data[0])
    assert_close(kept.ready.obs[0][0], own.obs, atol=1e-3)
    assert_close(kept.ready.state.inner.data.xpos[0], own.data.xpos, atol=1e-3)
    assert kept.ready.state.inner.data.time == 0
