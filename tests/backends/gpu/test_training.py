"""Whole runs through the kernel, under the transformations that users put around them."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from purejaxppo import make_trainer
from purejaxppo.algorithms.ppo import PPO
from purejaxppo.backends.gpu import launch as launching
from purejaxppo.util.platforms import tracing_for
from tests.backends.gpu.cases import Sized, kernel_trainer
from tests.helpers import assert_close, keys, tiny_config
from tests.probes import Everything

CONFIG = tiny_config("CartPole-v1", total_timesteps=64, kernel="xla")


@pytest.fixture
def launches(card, monkeypatch):
    """The number of agents in each launch that is traced. The first use's check makes one."""
    launch, agents = launching.launch, []

    def counted(plan, arrays):
        agents.append(len(arrays.minibatches))
        return launch(plan, arrays)

    monkeypatch.setattr(launching, "launch", counted)
    return agents


@tracing_for("gpu")
def train(trainer, key, **hparams):
    state, metrics = trainer.run(trainer.init(key, hparams), 2)
    return state.params, state.opt_state, metrics


def assert_as_plain(config, transform):
    found, expected = (transform(partial(train, x(config))) for x in (kernel_trainer, make_trainer))
    assert_close(found, expected, 2e-3, 1e-5)


def test_seeds_and_hyperparameters_become_one_grid(launches):
    def grid(train):
        over_seeds = jax.vmap(
            lambda x, key: train(key, learning_rate=x, clip_eps=20 * x), (None, 0)
        )
        return jax.jit(jax.vmap(over_seeds, (0, None)))(jnp.array([1e-3, 1e-2]), keys(3))

    assert_as_plain(CONFIG, grid)
    assert launches == [6, 6]


@pytest.mark.parametrize("env", ["Pendulum-v1", Everything("masked", "open"), "FourRooms-misc"])
def test_one_agent_with_normalised_and_structured_observations(env, launches):
    config = CONFIG.replace(env=env, normalize_obs=True, normalize_reward=True, target_kl=0.5)
    assert_as_plain(config, lambda train: jax.jit(train)(jax.random.key(0)))
    assert launches == [1, 1]


def test_a_state_moves_between_back_ends(launches):
    plain, fused = make_trainer(CONFIG), kernel_trainer(CONFIG)
    mixed = unmixed = plain.init(jax.random.key(0))
    plain_run, fused_run = (
        jax.jit(tracing_for("gpu")(x.run), static_argnums=1) for x in (plain, fused)
    )
    for run in (fused_run, plain_run):
        mixed, unmixed = run(mixed, 1).state, plain_run(unmixed, 1).state
    assert jax.tree.map(jax.typeof, mixed) == jax.tree.map(jax.typeof, unmixed)
    assert_close((mixed.params, mixed.opt_state), (unmixed.params, unmixed.opt_state), 2e-3, 1e-5)
    assert launches


def test_a_meta_gradient_goes_through_plain_jax(launches):
    def slope(train):
        def value_loss(rate):
            return train(jax.random.key(0), learning_rate=rate)[2]["value_loss"][-1]

        result = jax.jit(jax.grad(value_loss))(1e-2)
        assert result != 0
        return result

    assert_as_plain(CONFIG, slope)
    assert not launches


@pytest.mark.devices(2)
def test_shard_map_gives_each_device_a_grid(launches):
    mesh, seeds = jax.sharding.Mesh(jax.devices()[:2], "seeds"), PartitionSpec("seeds")
    spread = partial(jax.shard_map, mesh=mesh, in_specs=seeds, out_specs=seeds)
    assert_as_plain(CONFIG, lambda train: jax.jit(spread(jax.vmap(train)))(keys(6)))
    assert launches == [3, 3]


@pytest.mark.devices(2)
def test_jit_alone_shares_plain_jax_among_devices(launches, caplog):
    seeds = NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "seeds"), PartitionSpec("seeds"))
    assert_as_plain(CONFIG, lambda train: jax.jit(jax.vmap(train), in_shardings=seeds)(keys(4)))
    assert not launches
    assert "shard_map can" in caplog.text


@pytest.mark.parametrize(("agents", "expected"), [(2, []), (56, [56])])
def test_large_minibatches_need_enough_agents(agents, expected, launches, caplog, monkeypatch):
    monkeypatch.setattr("purejaxppo.backends.gpu.steps.check_on_card", lambda *_: None)
    trainer = kernel_trainer(CONFIG.replace(num_envs=256, total_timesteps=10**4))
    jax.jit(jax.vmap(partial(train, trainer))).lower(keys(agents))
    assert launches == expected
    assert ("minibatches of 1,024 would leave the card idle" in caplog.text) == (not expected)


def first_use():
    jax.jit(jax.vmap(partial(train, kernel_trainer(CONFIG.replace(env=Sized()))))).lower(keys(2))


def test_the_first_use_refuses_a_kernel_that_is_wrong(card, monkeypatch):
    launch = launching.launch

    def with_half_the_value_loss(plan, arrays):
        return launch(plan, arrays._replace(hparams=arrays.hparams.at[:, 1].divide(2)))

    monkeypatch.setattr(launching, "launch", with_half_the_value_loss)
    with pytest.raises(ValueError, match=r"differs from plain JAX: .*grad_norm.*Set kernel='xla'"):
        first_use()


def test_the_first_use_refuses_programs_that_disagree(card, monkeypatch):
    launch = launching.launch

    def with_a_race(plan, arrays):
        params, *others = launch(plan, arrays)
        return params.at[1, 0].add(1e-6), *others

    monkeypatch.setattr(launching, "launch", with_a_race)
    with pytest.raises(ValueError, match="differs from plain JAX: copies of one agent"):
        first_use()


def test_an_edited_loss_runs_in_plain_jax(launches, monkeypatch):
    loss = PPO.loss

    def with_a_metric(*arguments):
        total, metrics = loss(*arguments)
        return total, metrics | {"twice": 2 * metrics["entropy"]}

    monkeypatch.setattr(PPO, "loss", with_a_metric)
    *_, metrics = jax.jit(partial(train, kernel_trainer(CONFIG)))(jax.random.key(0))
    assert_close(metrics["twice"], 2 * metrics["entropy"])
    assert not launches
