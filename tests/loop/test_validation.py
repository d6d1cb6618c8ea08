"""Ordinary calls that could give a wrong result without a word."""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from purejaxppo import (
    Config,
    load_checkpoint,
    make_sharded_trainer,
    make_trainer,
    runs,
    save_checkpoint,
)
from purejaxppo.config import as_config
from purejaxppo.core.types import TrainResult
from tests.envs.test_resets import Clock, Limits
from tests.helpers import assert_same_bits, keys, pick, tiny_config

KEY = jax.random.key(0)


class Patient(Clock):
    def step(self, key, state, action, params):
        return super().step(key, state, 0, params)


CONFIG = tiny_config(Patient(), kernel="xla")


@pytest.fixture(scope="module")
def state():
    return jax.jit(make_trainer(CONFIG).init)(KEY, None, {"falls_at": 7})


def length(trainer, state, **options):
    return int(trainer.evaluate(state, KEY, 1, **options).lengths[0])


def test_evaluation_takes_other_parameters_over_the_states(state):
    with warnings.catch_warnings(action="error", category=UserWarning):
        trainer = make_trainer(CONFIG.replace(env_params={"max_steps_in_episode": 5}))
        assert length(trainer, state, env_params={"max_steps_in_episode": 9}) == 7
        assert length(make_trainer(CONFIG), state) == 3
        assert length(trainer, state) == 5


@pytest.mark.slow
def test_what_a_config_changes_holds_over_a_state_and_the_rest_of_a_sweep_survives():
    first, rates = make_trainer(CONFIG), jnp.array([0.25, 0.5])
    states = jax.jit(jax.vmap(first.init))(
        keys(2), {"learning_rate": rates}, {"falls_at": jnp.array([4, 9])}
    )
    other = make_trainer(CONFIG.replace(gamma=0.5, env_params={"max_steps_in_episode": 6}))

    @jax.jit
    @jax.vmap
    def in_chunks(state):
        return jax.lax.scan(lambda state, _: tuple(other.run(state, 1)), state, length=2)

    states, metrics = in_chunks(states)
    assert states.hparams["gamma"].tolist() == [0.5, 0.5]
    assert metrics["learning_rate"][:, 0, 0].tolist() == [0.25, 0.5]
    assert metrics["episode_length"][:, -1, 0].tolist() == [4, 6]
    # Once the config's change is in, the state is again the user's to change.
    edited = states.replace(hparams=states.hparams | {"gamma": jnp.array([0.25, 0.75])})
    assert in_chunks(edited)[0].hparams["gamma"].tolist() == [0.25, 0.75]

    frozen = make_trainer(CONFIG.replace(learning_rate=0.0))
    after = jax.jit(jax.vmap(lambda state: frozen.run(state, 1).state))(states)
    assert_same_bits(after.params, states.params)
    assert after.env_params.max_steps_in_episode.tolist() == [3, 3]


def test_a_state_is_refused_wherever_another_activation_would_make_it_another_policy(
    state, tmp_path
):
    other, problem = (
        CONFIG.replace(activation="relu"),
        "activation='tanh', but the config has 'relu'",
    )
    trainer, result = make_trainer(other), (state, {"episode_return": np.zeros(0)})
    save_checkpoint(tmp_path / "right", CONFIG, state)
    for use in (
        lambda: jax.jit(lambda state: trainer.run(state, 1))(state),
        lambda: trainer.evaluate(state, KEY),
        lambda: trainer.policy(state),
        lambda: save_checkpoint(tmp_path / "wrong", other, state),
        lambda: runs.save(other, result, tmp_path / "run"),
        lambda: load_checkpoint(tmp_path / "right", other),
    ):
        with pytest.raises(ValueError, match=problem):
            use()
    assert [path.name for path in tmp_path.iterdir()] == ["right"]


@pytest.mark.slow
def test_each_agent_of_a_batch_can_get_its_own_parameters():
    trainer = make_sharded_trainer(CONFIG, devices=1)
    states, limits = jax.jit(trainer.init)(keys(2)), {"max_steps_in_episode": jnp.array([4, 6])}
    assert trainer.evaluate(states, keys(2), 1, env_params=limits).lengths.tolist() == [[4], [6]]


@pytest.mark.slow
@pytest.mark.parametrize("params", [{"max_steps_in_episode": 2}, Limits(2)])
def test_a_states_parameters_can_be_replaced_by_plain_numbers(state, params):
    trainer, state = make_trainer(CONFIG), state.replace(env_params=params)
    assert length(trainer, state) == 2
    assert trainer.run(state, 1).metrics["episode_length"] == 2
    assert trainer.policy(state).act(np.zeros(2)) in (0, 1)


@pytest.mark.slow
def test_training_past_the_end_of_the_annealing_is_named(state):
    def trace(state, updates, **changes):
        jax.eval_shape(lambda: make_trainer(CONFIG.replace(**changes)).run(state, updates))

    late = pick(state).replace(update_index=np.int32(3))
    with pytest.warns(UserWarning, match="1 of these 2 will learn nothing"):
        trace(late, 2)
    with pytest.warns(UserWarning, match="2 of these 6 will learn nothing"):
        jax.eval_shape(lambda state: make_trainer(CONFIG).run(state, 6), state)
    with warnings.catch_warnings(action="error", category=UserWarning):
        trace(late, 1)
        trace(late, 9, anneal_lr=False)


@pytest.mark.parametrize("name", ["agent.onnx", "agent.StableHLO", "gs://bucket/agent.npz"])
def test_a_policy_is_not_saved_under_a_misleading_name(state, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"name it \.npz|looks like a URL"):
        make_trainer(CONFIG).policy(state).save(name)
    assert not list(tmp_path.iterdir())


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, obs):
        self.sow("intermediates", "features", obs)
        return nn.Dense(2)(obs), nn.Dense(1)(obs)[..., 0]


class SowingNNX(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(2, 3, rngs=rngs)

    def __call__(self, obs):
        self.sow(nnx.Intermediate, "features", obs)
        return self.layer(obs)[..., :2], self.layer(obs)[..., 2]


@pytest.mark.parametrize("network", [Sowing(), SowingNNX])
def test_what_a_network_sows_is_not_dropped_in_silence(network):
    with pytest.raises(ValueError, match=r"Sowing.* not a parameter.*Instead of sow"):
        make_trainer(CONFIG.replace(network=network))


@pytest.mark.slow
def test_purejaxrls_spellings_work_or_lead_to_ours(state):
    hparams = make_trainer(CONFIG).init(KEY, {"LR": 0.5, "GAMMA": 0.25}).hparams
    assert (hparams["learning_rate"], hparams["gamma"]) == (0.5, 0.25)
    out = TrainResult(state, {"entropy": 1})
    assert out["metrics"] is out.metrics is out[1]
    with pytest.raises(KeyError, match=r"out\.state"):
        out["runner_state"]
    with pytest.raises(ValueError, match=r"'SEED'.*jax\.random\.key\(seed\).*'NUM_SEEDS'.*vmap"):
        as_config({"ENV_NAME": "e", "SEED": 0, "NUM_SEEDS": 2})
    with pytest.raises(ValueError, match=r"'update_epochs'.*'clip_eps'.*'learning_rate'"):
        Config(env="e", n_epochs=1, clip_range=0.1, LR=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"optimizer": "muon"}, {"extra_critic_steps": 2}, {"randomize": {"length": (1, 2)}}]
)
def test_a_config_that_needs_other_state_is_refused_by_name(change):
    config = tiny_config("CartPole-v1", kernel="xla")
    first, other = make_trainer(config), make_trainer(config.replace(**change))
    with pytest.raises(ValueError, match=f"began with another .*{min(change)}.*policy="):
        jax.eval_shape(lambda key: other.run(first.init(key), 1), jax.random.key(0))
