"""Files that released versions wrote. They are never made again: each must keep opening."""

import json
import math
import re
import shutil
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from purejaxppo import load_checkpoint, load_policy, make_trainer, rewards, runs, save_checkpoint
from purejaxppo.checkpoints.names import as_name, by_stored_name
from purejaxppo.config.records import as_once_meant
from purejaxppo.util.errors import opening_stored
from tests.helpers import assert_close, assert_same_bits, tiny_config

DATA = Path(__file__).parents[1] / "data"
FIRST = DATA / "format-1"


@pytest.mark.slow
def test_stored_policies_act_as_they_did():
    for name, case in json.loads((FIRST / "expected.json").read_text()).items():
        policy = load_policy(FIRST / f"{name}.npz")
        step = jax.jit(policy.step)
        action, _ = step(case["obs"], step(case["obs"], policy.initial_carry())[1])
        assert_close(np.asarray(action), np.asarray(case["second_action"]), atol=1e-5)
        assert_close(jax.jit(policy.value)(case["obs"]), case["value"], atol=1e-5)


def test_policies_of_version_2_keep_their_starts_masks_and_outliers():
    folder = DATA / "format-2-policies"
    for name, case in json.loads((folder / "expected.json").read_text()).items():
        policy = load_policy(folder / f"{name}.npz")
        assert_close(jax.jit(policy.act)(case["obs"]), np.array(case["action"]), atol=1e-5)
        assert_close(jax.jit(policy.value)(case["obs"]), np.array(case["value"]), atol=1e-5)


@pytest.mark.slow
@pytest.mark.every_python
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_opens_and_resumes(version, tmp_path):
    run = shutil.copytree(DATA / f"format-{version}/run", tmp_path / "run")
    config, state = runs.load(run)
    policy = make_trainer(config).policy(jax.tree.map(lambda x: x[1], state))
    assert_close(
        jax.tree.leaves(policy), jax.tree.leaves(load_policy(FIRST / "pendulum.npz")), 0, 0
    )

    with pytest.raises(ValueError, match="precision is 'bfloat16', but was 'float32'"):
        runs.resume(run, config={"precision": "bfloat16"})
    unbroken = np.genfromtxt(FIRST / "unbroken.csv", delimiter=",", names=True)
    metrics = runs.read_metrics(runs.resume(run))
    for name in ("step", "episode_return", "value_loss", "learning_rate"):
        assert_close(metrics[name].T.ravel(), unbroken[name], rtol=1e-3)


@pytest.mark.slow
def test_stored_preferences_rewards_and_q_values_are_as_they_were():
    expected = np.load(FIRST / "parts/expected.npz")
    played = rewards.load_preferences(FIRST / "parts/preferences.npz").trajectories
    assert_close(
        rewards.load_reward_model(FIRST / "parts/reward.npz").score(played), expected["scores"]
    )
    assert_close(load_policy(FIRST / "parts/q.npz").value(played.obs[:, 0]), expected["values"])


KINDS = ["ppo_penalty", "a3c", "reinforce", "trpo", "rmsprop"]


def stored(kind, version):
    """Between them, these have every part that keeps a state."""
    parts = FIRST / "parts"
    played = rewards.load_demonstrations(parts / "preferences.npz")
    model = rewards.load_reward_model(parts / "reward.npz")
    given = {
        "ppo_penalty": {"reward": rewards.KLPenalty(load_policy(parts / "reference.npz"), model)},
        "a3c": {"reward": rewards.AIRL(played, hidden_sizes=(2,))},
        "rmsprop": {"optimizer": optax.rmsprop},
    }
    of_first = parts if (parts / kind).exists() else DATA / "format-1-checkpoints"
    folder = (of_first if version == 1 else DATA / "format-2") / kind
    return folder, *load_checkpoint(folder, given.get(kind))


def listed_arrays(folder):
    return json.loads((folder / "checkpoint.json").read_text())["arrays"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_versions_1_and_2_open_whole_and_alike(kind, tmp_path):
    (first, config, state), (second, _, expected) = stored(kind, 1), stored(kind, 2)
    assert_same_bits(state, expected)
    sizes = sorted(math.prod(shape) for _, _, shape in listed_arrays(first))
    save_checkpoint(tmp_path, config, state)
    kept = [
        x
        for x in listed_arrays(tmp_path)
        if not re.search("^configured/|^reward_peak/|/clip$", x[0])
    ]
    assert sorted(kept) == sorted(listed_arrays(second))
    assert sum(math.prod(shape) for _, _, shape in kept) == sum(sizes)


@pytest.mark.slow
def test_a_run_opens_and_resumes_though_a_new_one_like_it_is_refused(tmp_path):
    config = tiny_config("pgx/kuhn_poker", advantage="n_step", kernel="xla")
    with pytest.raises(ValueError, match="n_step"):
        runs.train(config, tmp_path)
    with opening_stored():  # as an earlier release did
        runs.train(config, tmp_path)
    assert runs.load(tmp_path)[0] == load_checkpoint(tmp_path / "checkpoints/4")[0] == config
    assert runs.evaluate(tmp_path, num_episodes=2).returns.shape == (1, 2)
    assert runs.read_metrics(runs.resume(tmp_path, total_timesteps=160))["step"][0, -1] == 160


@pytest.mark.slow
def test_a_run_from_before_hanabi_had_a_mask_keeps_its_observations_and_resumes(tmp_path):
    run = shutil.copytree(DATA / "format-2-hanabi", tmp_path / "run")
    shapes = {name: shape for name, _, shape in listed_arrays(run / "checkpoints/2")}
    _, state = runs.load(run)
    mask, agent, obs = state.envs.obs
    assert (mask.all(), agent.ravel().tolist()) == (True, [0, 1, 0, 1])
    assert list(obs.shape) == shapes["envs/obs/1"]
    assert state.obs_moments[2].weight.min() == 32
    assert runs.read_metrics(runs.resume(run, total_timesteps=32))["update"].shape == (1, 4)


def test_an_older_record_of_go_names_the_board_that_it_had():
    plain, with_komi = ({"env": "pgx/go_9x9", "env_kwargs": x} for x in (None, {"komi": 6.5}))
    assert as_once_meant(plain) == plain
    assert as_once_meant(with_komi)["env_kwargs"] == {"komi": 6.5, "size": 19}


def test_version_3_opens_with_what_its_config_said_and_its_reward_peak(tmp_path):
    config, state = load_checkpoint(DATA / "format-3/ppo")
    assert (state.hparams["gamma"], state.configured.hparams["gamma"]) == (0.5, np.float32(0.99))
    assert (state.env_params.gravity, state.configured.env_params.gravity) == (4, 3)
    assert (*state.reward_peak, state.obs_moments[0].clip) == (1, 0, 0, np.float32(1e30))
    save_checkpoint(tmp_path, config, state)
    assert listed_arrays(tmp_path) == listed_arrays(DATA / "format-3/ppo")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["robot", "opponents", "teams", "pixels"])
def test_a_run_of_version_3_matches_its_policy_file_and_trains_on_as_it_did(kind, tmp_path):
    """Between them, these have a history, a delay, past selves, teams, and a CNN with memory."""
    folder = DATA / "format-3" / kind
    run = shutil.copytree(folder / "run", tmp_path / "run")
    config, state = runs.load(run)
    policy = make_trainer(config).policy(jax.tree.map(lambda x: x[0], state))
    saved = load_policy(folder / "policy.npz")
    assert (saved.observations, saved.network) == (policy.observations, policy.network)
    assert_close(jax.tree.leaves(saved), jax.tree.leaves(policy), 0, 0)

    metrics = runs.read_metrics(runs.resume(run, total_timesteps=128))
    for name, expected in json.loads((folder / "resumed.json").read_text()).items():
        assert_close(metrics[name][0], np.array(expected), rtol=1e-3)


def test_an_older_agent_keeps_the_clip_that_it_was_trained_with(tmp_path):
    config, state = runs.load(DATA / "format-2/run")
    save_checkpoint(tmp_path / "again", config, state)
    load_policy(FIRST / "pendulum.npz").save(tmp_path / "again.npz")
    state = jax.tree.map(lambda x: x[1], load_checkpoint(tmp_path / "again")[1])
    for policy in (make_trainer(config).policy(state), load_policy(tmp_path / "again.npz")):
        far, further = policy.value(np.float32([[0, 0, 1e3], [0, 0, 1e6]]))
        assert far == further


@pytest.mark.slow
def test_a_changed_config_holds_over_an_older_checkpoint():
    path = DATA / "format-2/run/checkpoints/2"
    config, state = load_checkpoint(path, {"gamma": 0.5, "env_params": {"g": 3.0}})
    state = jax.tree.map(lambda x: x[0], state)
    state = state.replace(hparams=state.hparams | {"clip_eps": 0.25})  # as a sweep's would be
    after = jax.jit(partial(make_trainer(config).run, num_updates=1))(state).state
    assert (after.hparams["gamma"], after.hparams["clip_eps"], after.env_params.g) == (0.5, 0.25, 3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_version_1_state_trains_on_as_it_did_in_its_release(kind):
    _, config, state = stored(kind, 1)
    run = partial(make_trainer(config.replace(anneal_lr=False)).run, num_updates=2)
    state, metrics = jax.jit(run)(state)
    expected = np.load(DATA / "format-1-checkpoints/two-updates-later.npz")
    assert_close(ravel_pytree(state.params)[0], expected[kind], rtol=1e-3, atol=1e-5)
    if "discriminator_loss" in metrics:
        assert_close(metrics["discriminator_loss"], expected["discriminator_loss"])


def test_adams_moments_are_stored_beside_their_parameters():
    _, _, state = stored("reinforce", 2)
    numbered = ravel_pytree(state.params)[0] * 3
    arrays = by_stored_name(state.replace(opt_state=state.opt_state.replace(mean=numbered)))
    for name in ("actor/hidden_0/kernel", "actor/output/bias"):
        assert_same_bits(arrays[f"optimizer/first_moment/{name}"], 3 * arrays[f"params/{name}"])


def test_keys_of_any_kind_get_names_of_their_own():
    odd = {
        "a/b": 0,
        "a": {"b": 0, "c.d": 0, "e']f": 0, "": 0},
        "n": {-1: 0, 1: 0},
        "t": {(1, "x"): 0},
    }
    state = stored("reinforce", 2)[2].replace(env_params=odd)
    names = [name for name in by_stored_name(state) if name.startswith("env_params")]
    assert len(names) == len(jax.tree.leaves(odd))
    paths = jax.tree.leaves_with_path(odd)
    assert names == [as_name(f".env_params{jax.tree_util.keystr(path)}") for path, _ in paths]


@pytest.mark.slow
def test_a_stored_sweep_resumes(tmp_path):
    """It has one finished batch, one under way, and one to come."""
    sweep = runs.resume(shutil.copytree(FIRST / "sweep", tmp_path / "sweep"))
    paths = sweep / "scores.csv", FIRST / "sweep-scores.csv"
    assert_close(*(np.loadtxt(path, delimiter=",", skiprows=1) for path in paths), rtol=1e-3)


@pytest.mark.slow
def test_a_32_bit_run_goes_on_in_64_bit_mode(tmp_path):
    run = shutil.copytree(FIRST / "run", tmp_path / "run")
    with jax.enable_x64(), pytest.warns(UserWarning, match="without JAX_ENABLE_X64"):
        runs.resume(run)
    unbroken = np.genfromtxt(FIRST / "unbroken.csv", delimiter=",", names=True)
    assert runs.read_metrics(run)["step"].size == len(unbroken)
