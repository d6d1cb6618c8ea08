import gymnax
import jax
import numpy as np
import pytest

from purejaxppo import make_trainer
from purejaxppo.envs import make_env
from tests.helpers import all_finite, keys, tiny_config

# MNISTBandit downloads its data.
NAMES = [name for name in gymnax.registered_envs if not name.startswith("MNIST")]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_environment_trains(name, capfd):
    trainer = make_trainer(tiny_config(name, normalize_obs="MinAtar" not in name))

    @jax.jit
    def train(key):
        start = trainer.init(key)
        return start, *trainer.run(start, 2)

    start, end, metrics = train(jax.random.key(0))
    assert all_finite((end.params, end.obs_moments, metrics["policy_loss"]))
    assert not metrics["skipped_steps"].any()
    assert not np.array_equal(*(state.params["critic"]["output"]["bias"] for state in (start, end)))
    assert "simplifier" not in capfd.readouterr().err  # XLA complains of some unrolled hashes
    # Equal types, weak ones included, mean that a chunked run compiles once.
    assert jax.tree.map(jax.typeof, start) == jax.tree.map(jax.typeof, end)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if "MinAtar" in name])
def test_minatar_observations_lose_nothing_as_bytes(name):
    env, params = gymnax.make(name)

    def step(state, key):
        obs, state, *_ = env.step(key, state, env.action_space(params).sample(key), params)
        return state, obs

    def play(key):
        return jax.lax.scan(step, env.reset(key, params)[1], keys(2000))[1]

    np.testing.assert_array_equal(np.unique(jax.jit(play)(jax.random.key(0))), [0, 1])


def test_names_match_in_any_case():
    assert make_env("cartpole-V1").env.name == "CartPole-v1"


def test_env_kwargs_reach_the_constructor():
    trainer = make_trainer(tiny_config("Catch-bsuite", env_kwargs={"rows": 6, "columns": 3}))
    assert jax.eval_shape(trainer.init, jax.random.key(0)).envs.obs[0].shape == (4, 18)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("CartPole-v2", {}, "Did you mean 'CartPole-v1'"),
        ("CartPole-v1", {"env_params": {"gravty": 1}}, "Did you mean 'gravity'"),
        ("CartPole-v1", {"env_params": {"gravity": "low"}}, "gravity.*one number"),
        ("CartPole-v1", {"env_params": 3}, "env_params must be a mapping"),
        ("CartPole-v1", {"env_kwargs": {"size": 3}}, "env_kwargs={'size': 3}"),
    ],
)
def test_bad_names_and_params_are_refused(name, changes, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(tiny_config(name, **changes))
