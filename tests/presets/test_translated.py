"""Brax's settings in our terms, against Brax's own code and counts worked out by hand."""

import inspect
import json
import math

import jax
import jax.numpy as jnp
import pytest
from brax.training.agents.ppo import losses, networks, train
from brax.training.types import Transition
from mujoco_playground import registry
from mujoco_playground.config import dm_control_suite_params, locomotion_params, manipulation_params

from purejaxppo import gae, preset
from purejaxppo.cli import main
from purejaxppo.envs import env_of
from purejaxppo.envs.suites import brax
from purejaxppo.presets import find_preset
from purejaxppo.presets.derived import TABLES, from_brax

BRAX_DEFAULTS = TABLES["brax_defaults"] | {"max_grad_norm": None}
BRAX_NETWORKS = {name: tuple(sizes) for name, sizes in TABLES["brax_networks"].items()}
THEIRS = {
    **{"num_timesteps": 10**6, "num_envs": 8, "batch_size": 12, "num_minibatches": 2},
    **{"unroll_length": 5, "num_updates_per_batch": 7, "normalize_observations": False},
    **{"learning_rate": 0.1, "discounting": 0.2, "entropy_cost": 0.4},
}


def test_every_task_has_a_preset():
    names = [f"playground/{x}" for x in registry.ALL_ENVS] + [f"brax/{x}" for x in brax.names()]
    for name in names:
        assert find_preset({"env": name}).source != "untuned"
        assert preset(name).num_updates >= 10


def test_the_defaults_are_braxs():
    for ours, function in (BRAX_DEFAULTS, train.train), (BRAX_NETWORKS, networks.make_ppo_networks):
        parameters = inspect.signature(function).parameters
        assert ours == {name: parameters[name].default for name in ours}
    assert parameters["activation"].default is jax.nn.swish
    assert parameters["distribution_type"].default == "tanh_normal"


def test_each_setting_is_translated():
    given = {"gae_lambda": 0.5, "clipping_epsilon": 0.6, "max_grad_norm": 0.7, "action_repeat": 4}
    sizes = {"policy_hidden_layer_sizes": [3], "value_hidden_layer_sizes": [9, 9]}
    assert from_brax(THEIRS | given | {"network_factory": sizes}) == {
        **{"total_timesteps": 2084 * 120, "env_kwargs": {"action_repeat": 4}},
        # Two minibatches of 12 sequences are three sequences from each of 8 environments.
        **{"num_envs": 8, "num_steps": 15, "num_minibatches": 2, "update_epochs": 7},
        **{"learning_rate": 0.1, "gamma": 0.2, "ent_coef": 0.4, "gae_lambda": 0.426},
        **{"clip_eps": 0.6, "max_grad_norm": 0.7, "vf_coef": 0.25, "anneal_lr": False},
        **{"normalize_obs": False, "normalize_reward": True, "normalize_advantages": True},
        **{"hidden_sizes": (3,), "critic_hidden_sizes": (9, 9), "activation": "swish"},
        **{"squash_actions": True, "initial_std": math.log(2), "stagger_resets": True},
        **{"recompute_advantages": True, "state_dependent_std": True},
    }
    # Six rounds, each of which needs 1,388.9 updates of 120 steps.
    rounds = {"num_evals": 3, "num_resets_per_eval": 3, "episode_length": 1000}
    assert from_brax(THEIRS | rounds)["total_timesteps"] == 6 * 1389 * 120
    assert from_brax(THEIRS | rounds)["start_lifetime"] == 1389 * 15
    assert "training_time_limit" not in from_brax(THEIRS | rounds)
    assert from_brax(THEIRS | rounds | {"num_timesteps": 1440})["training_time_limit"] == 2 * 15
    assert from_brax(THEIRS)["max_grad_norm"] == 1
    assert "env_kwargs" not in from_brax(THEIRS | given, default_repeat=4)


def test_the_value_loss_and_the_first_deviation_are_braxs():
    """With weights of 0 the critic says 0, so the error of a last step is its reward."""
    nets, key, one = networks.make_ppo_networks(1, 1), jax.random.key(0), jnp.ones((1, 1))
    shapes = (jax.eval_shape(x.init, key) for x in (nets.policy_network, nets.value_network))
    params = losses.PPONetworkParams(*jax.tree.map(jnp.zeros_like, tuple(shapes)))
    acted = {"raw_action": one[None], "log_prob": one, "distribution_params": jnp.ones((1, 1, 2))}
    extras = {"state_extras": {"truncation": 0 * one}, "policy_extras": acted}
    step = Transition(one[None], one[None], 3 * one, 0 * one, one[None], extras)
    _, theirs = jax.jit(lambda: losses.compute_ppo_loss(params, None, step, key, nets))()
    ours = from_brax(THEIRS)
    assert theirs["v_loss"] == pytest.approx(ours["vf_coef"] * 3**2)
    assert theirs["policy_dist_mean_std"] == pytest.approx(ours["initial_std"], abs=0.002)


@pytest.mark.parametrize(("unroll", "unrolls"), [(30, 16), (5, 16), (20, 1), (1, 4)])
def test_gae_looks_as_far_ahead_as_braxs(unroll, unrolls):
    """With values of 0 and rewards of 1, a critic's target is the sum of GAE's weights."""
    sizes = {"unroll_length": unroll, "batch_size": 4 * unrolls, "discounting": 0.995}
    ours = from_brax(THEIRS | sizes)
    assert ours["num_steps"] == unroll * unrolls
    zeros = jnp.zeros((unroll, 1))
    theirs, _ = losses.compute_gae(zeros, zeros, zeros + 1, zeros, zeros[0], 0.95, 0.995)
    zeros = jnp.zeros((ours["num_steps"], 1))
    targets = gae(zeros + 1, zeros, zeros, zeros > 0, zeros > 0, 0.995, ours["gae_lambda"])
    assert targets.mean() == pytest.approx(float(theirs.mean()), rel=0.01)


def test_playground_has_no_setting_that_is_overlooked():
    needless = {"num_eval_envs", "reward_scaling"}
    known = {*THEIRS, *BRAX_DEFAULTS, *needless, "episode_length", "network_factory"}
    for params, group in [
        (dm_control_suite_params, registry.dm_control_suite),
        (locomotion_params, registry.locomotion),
        (manipulation_params, registry.manipulation),
    ]:
        for task in group.ALL_ENVS:
            theirs = params.brax_ppo_config(task).to_dict()
            assert theirs.keys() <= known
            assert theirs["episode_length"] == registry.get_default_config(task).episode_length
            factory = theirs.get("network_factory", {})
            assert factory.keys() <= {*BRAX_NETWORKS, "policy_obs_key", "value_obs_key"}
            assert factory.get("policy_obs_key", "state") == "state"


def test_a_robot_gets_its_randomiser_and_a_control_task_none(capsys):
    robot, control = preset("playground/go1joystickflatterrain"), preset("playground/FingerSpin")
    assert (robot.randomize, robot.batch_size, robot.gamma) == (True, 256 * 32 * 20, 0.97)
    assert (control.randomize, control.batch_size, control.gamma) == (None, 1024 * 32 * 30, 0.95)
    assert capsys.readouterr().out == ""


@pytest.mark.slow
def test_a_repeated_action_shortens_a_brax_episode():
    assert env_of(preset("brax/reacher")).time_limit == 250


def test_only_preset_fits_a_batch_to_a_short_run():
    whole = preset("playground/CartpoleBalance", gamma=0.5)
    short = preset("playground/CartpoleBalance", gamma=0.5, num_envs=64, total_timesteps=10_000)
    sizes = {"num_envs": 64, "num_steps": 128, "num_minibatches": 8}
    assert short == whole.replace(**sizes, total_timesteps=10_000)
    assert preset("playground/CartpoleBalance", total_timesteps=2048 * 480).num_envs == 2048
    assert preset("MemoryChain-bsuite", total_timesteps=200).batch_size == 16 * 12
    with pytest.raises(ValueError, match="2048 \\* 480"):
        whole.replace(total_timesteps=10_000)
    with pytest.raises(ValueError, match="1024 \\* 64"):  # a user's own sizes never shrink
        preset("CartPole-v1", num_envs=1024, num_steps=64, total_timesteps=10_000)


@pytest.mark.slow
def test_the_command_line_does_the_same(capsys):
    main(["train", "playground/CartpoleBalance", "--total-timesteps", "1e4", "--dry-run"])
    output = capsys.readouterr()
    assert json.loads(output.out)["activation"] == "swish"
    assert "sized for a GPU" in output.err
    assert "so it has num_envs=16, num_steps=128, num_minibatches=8." in output.err


def test_another_network_leaves_the_presets_behind():
    assert preset("MemoryChain-bsuite", network="lstm").network == "lstm"
    assert preset("MemoryChain-bsuite", **{"network.size": 4}).network.size == 4
    with pytest.raises(ValueError, match="Did you mean 'num_envs'"):
        preset("CartPole-v1", n_envs=4)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--env-kwargs.backend", "spring"]])
def test_env_kwargs_add_to_the_presets_in_python_as_on_the_command_line(flags, capsys):
    main(["train", "brax/reacher", *flags, "--dry-run"])
    expected = {"action_repeat": 4} | ({"backend": "spring"} if flags else {})
    assert json.loads(capsys.readouterr().out)["env_kwargs"] == expected
    given = {"backend": "spring"} if flags else None
    assert preset("brax/reacher", env_kwargs=given).env_kwargs == expected


@pytest.mark.slow
@pytest.mark.parametrize("vary", ["total_timesteps=1e6,8192", "num_steps=32,128"])
def test_a_sweep_takes_a_batch_that_all_its_trials_fit(vary, capsys):
    budget = [] if "total" in vary else ["--total-timesteps", "8192"]
    main(["sweep", "brax/inverted_pendulum", "--vary", vary, *budget, "--dry-run"])
    assert "so it has num_envs=16" in capsys.readouterr().err
