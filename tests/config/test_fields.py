import copy
import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from purejaxppo import CNN, GRU, Config, Range, make_pbt, make_sharded_trainer, runs

CONFIG = Config(env="CartPole-v1", num_envs=4, num_steps=128, num_minibatches=4)


def test_num_updates_rounds_down():
    assert CONFIG.replace(total_timesteps=5e5).num_updates == 976
    assert CONFIG.replace(total_timesteps=1e10).num_updates == 19_531_250


def test_it_is_frozen_and_replace_copies():
    with pytest.raises(dataclasses.FrozenInstanceError):
        CONFIG.gamma = 0.5
    assert (CONFIG.replace(gamma=0.5).gamma, CONFIG.gamma) == (0.5, 0.99)


def test_it_copies_pickles_and_hashes():
    assert {CONFIG} == {copy.deepcopy(CONFIG), pickle.loads(pickle.dumps(CONFIG))}


def test_values_are_tidied():
    config = CONFIG.replace(num_envs=np.int64(8), gamma=jnp.float32(0.5), hidden_sizes=[32, 16.0])
    assert repr((config.num_envs, config.gamma, config.hidden_sizes)) == "(8, 0.5, (32, 16))"


def test_later_edits_of_a_mapping_do_not_reach_it():
    overrides = {"gravity": 1.0}
    config = CONFIG.replace(env_params=overrides)
    overrides["gravity"] = 2.0
    assert config.env_params == {"gravity": 1.0}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rat": 1}, "'learning_rat'.*Did you mean 'learning_rate'"),
        ({"learning_rate": -1}, "learning_rate=-1.*0 or more"),
        ({"learning_rate": float("nan")}, "learning_rate=nan"),
        ({"learning_rate": float("inf")}, "learning_rate=inf.*finite"),
        ({"learning_rate": "3e-4"}, "learning_rate='3e-4' must be a number"),
        ({"learning_rate": np.ones(3)}, "learning_rate.*vmap"),
        ({"gamma": 1.5}, "gamma=1.5.*from 0 to 1"),
        ({"clip_eps": 0}, "clip_eps=0.*above 0"),
        ({"target_kl": -1}, "target_kl=-1"),
        ({"num_envs": 0}, "num_envs=0.*such as 1"),
        ({"num_envs": 4.4}, "num_envs=4.4.*such as 4"),
        ({"num_envs": True}, "num_envs=True"),
        ({"num_minibatches": 7}, "num_minibatches=7.*512.*nearest that does is 8"),
        ({"num_minibatches": 1024}, "nearest that does is 512"),
        ({"total_timesteps": 100}, "total_timesteps=100.*from 512"),
        ({"total_timesteps": 1e15}, "total_timesteps=1000000000000000 is out of range"),
        ({"num_envs": 1, "num_steps": 1, "num_minibatches": 1}, "normalize_advantages"),
        ({"anneal_lr": "no"}, "anneal_lr='no' must be True or False"),
        ({"hidden_sizes": 64}, "hidden_sizes=64.*sequence"),
        ({"hidden_sizes": (64, 0)}, r"hidden_sizes\[1\]=0"),
        ({"activation": "rleu"}, "Did you mean 'relu'"),
        ({"network": "mamba"}, "network 'mamba'.*mlp"),
        ({"network": 3}, "network=3 must be one of"),
        ({"network": GRU}, r"pass GRU\(\) instead"),
        ({"network": "gru", "num_minibatches": 8}, "num_envs=4.*whole sequences.*does is 4"),
        ({"initial_std": 0}, "initial_std=0.*above 0"),
        ({"optimizer": optax.sgd(0.1)}, "ready-built"),
        ({"optimizer": "sgd"}, "optimizer='sgd'"),
        ({"env": 3}, "env=3"),
        ({"env": dict}, r"pass dict\(\) instead"),
    ],
)
def test_a_bad_setting_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        CONFIG.replace(**changes)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (GRU, {"size": 0}, "network.size=0"),
        (CNN, {"channels": 16}, "network.channels=16.*sequence"),
        (CNN, {"channels": ()}, "one or more layers"),
        (CNN, {"channels": (8, 8), "strides": (2,)}, r"network.strides=\(2,\).*\(8, 8\)"),
        (CNN, {"kernel_sizes": (5,)}, "network.channels=None"),
    ],
)
def test_a_bad_network_setting_is_named(kind, settings, message):
    with pytest.raises(ValueError, match=message):
        kind(**settings)


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda: CONFIG.replace(update_epochs=1e9), "1,000,000"),
        (lambda: CONFIG.replace(eval_episodes=1e9), "10,000,000"),
        (lambda: runs.train(CONFIG, seeds=1e9), "1,000,000"),
        (lambda: runs.sweep(CONFIG, {"gamma": [1]}, fresh_seeds=1e9), "1,000,000"),
        (lambda: runs.sweep(CONFIG, {"gamma": [1]}, num_episodes=1e9), "10,000,000"),
        (lambda: make_pbt(CONFIG, {"gamma": Range(0, 1)}, population=1e9), "1,000,000"),
        (lambda: make_sharded_trainer(CONFIG, devices=1e9), "65,536"),
    ],
)
def test_a_count_of_a_billion_is_refused_with_its_limit(call, limit):
    with pytest.raises(ValueError, match=f"too large: the limit is {limit}\\."):
        call()
