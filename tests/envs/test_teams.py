"""Several agents, through JaxMARL."""

import jax
import jax.numpy as jnp
import jaxmarl
import numpy as np
import pytest
from jaxmarl.environments import spaces
from jaxmarl.wrappers.baselines import LogWrapper

from purejaxppo import GRU, Config, make_sharded_trainer, make_train, make_trainer, rewards, runs
from purejaxppo.cli import main
from purejaxppo.envs import env_of
from tests.helpers import all_finite, assert_close, keys, recorded_updates, tiny_config
from tests.lowered import host_waits

KEY = jax.random.key(0)


class Relay(jaxmarl.environments.MultiAgentEnv):
    """The short agent is paid 1 and is done after two steps. The long one is paid its action."""

    def __init__(self, length=4, max_steps=4):
        super().__init__(2)
        self.agents, self.length, self.max_steps = ["short", "long"], length, max_steps
        self.action_spaces = {"short": spaces.Discrete(2), "long": spaces.Discrete(3)}

    def reset(self, key):
        return self.get_obs(jnp.int32(0)), jnp.int32(0)

    def get_obs(self, time):
        return {"short": jnp.array([1.0 + time]), "long": jnp.array([-1.0 - time, 7.0])}

    def step_env(self, key, time, actions):
        time += 1
        over, is_legal = time >= self.length, actions["short"] < 2
        paid = {
            "short": jnp.where(is_legal, 1.0 * (time <= 2), jnp.nan),
            "long": 1.0 * actions["long"],
        }
        dones = {"short": time >= 2, "long": over, "__all__": over}
        return self.get_obs(time), time, paid, dones, {"size": {"short": 1, "long": 3}}


@pytest.mark.parametrize("max_steps", [4, 5])
def test_each_agent_has_its_own_observation_mask_reward_and_end(max_steps):
    logged = ["size", "reward/short:sum"]
    config = tiny_config(
        Relay(4, max_steps), normalize_reward=False, privileged_critic=True, log_info=logged
    )
    (update,) = recorded_updates(config, 1)
    rollout, metrics = update.rollout, update.metrics
    obs = update.policy.observations.unflatten(rollout.obs)
    assert obs["agent"][0].tolist() == [0, 1] * 4
    assert obs["obs"][:5, 2].tolist() == [[1, 0], [2, 0], [0, 0], [0, 0], [1, 0]]
    assert obs["obs"][:5, 3, 0].tolist() == [-1, -2, -3, -4, -1]
    assert obs["privileged"][1, 2:4].tolist() == [[2, 0, -2, 7]] * 2
    assert obs["action_mask"][0, :2].tolist() == [[True, True, False], [True] * 3]
    assert rollout.reward[:, 2].tolist() == [1, 1, 0, 0] * 2
    assert rollout.reward[:, 1::2].tolist() == rollout.action[:, 1::2].tolist()
    ends = rollout.truncated if max_steps == 4 else rollout.terminated
    assert ends.tolist() == rollout.ended.tolist() == ([[False] * 8] * 3 + [[True] * 8]) * 2
    assert update.policy.observations.unflatten(rollout.next_obs)["obs"][3, 1].tolist() == [-5, 7]
    assert (metrics["episodes"], metrics["info/size"], metrics["info/reward/short:sum"]) == (
        8,
        2,
        2,
    )
    assert_close(metrics["episode_return"], rollout.reward.sum() / 16)


@pytest.mark.parametrize("settings", [{}, {"network": GRU(size=4), "privileged_critic": True}])
def test_one_network_learns_for_all_under_vmap(settings):
    config = tiny_config(
        Relay(), total_timesteps=1600, learning_rate=0.03, eval_every=99, **settings
    )
    program = jax.jit(jax.vmap(make_train(config)))
    assert program(keys(2)).metrics["eval_return"][:, -1].tolist() == [(2 + 8) / 2] * 2
    assert not host_waits(jax.jit(make_train(config.replace(eval_every=None))).trace(KEY))


@pytest.mark.devices(2)
@pytest.mark.slow
def test_an_environments_agents_stay_on_one_device():
    trainer = make_sharded_trainer(tiny_config(Relay()), 2, devices_per_agent=2)
    state, metrics = jax.jit(trainer.train)(keys(1))
    assert metrics["episodes"].tolist() == [[8] * 4]
    assert all_finite((state.params, metrics["episode_return"]))


@pytest.mark.parametrize("action_type", ["Discrete", "Continuous"])
def test_mpe_agents_whose_spaces_differ_step_as_in_jaxmarl(action_type):
    own = jaxmarl.make("MPE_simple_speaker_listener_v4", action_type=action_type)
    env = env_of(Config(env=own))
    envs = env.reset(keys(2), None)
    if action_type == "Discrete":
        actions, theirs = jnp.array([2, 4]), (2, 4)
    else:
        actions = jnp.linspace(-1, 1, 10).reshape(2, 5)
        theirs = (actions[0, :3] + 1) / 2, (actions[1] + 1) / 2
    inner = jax.tree.map(lambda x: x[0], envs.state.inner)
    obs, _, paid, *_ = own.step_env(KEY, inner, dict(zip(own.agents, theirs, strict=True)))
    envs, outcome = env.step(keys(2), envs, actions, None)
    speaker, listener = env.observations.unflatten(envs.obs)["obs"]
    assert_close([speaker[:3], listener], [obs[name] for name in own.agents])
    assert not speaker[3:].any()
    assert_close(list(outcome.reward), [paid[name] for name in own.agents])


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match="wrapped in LogWrapper"):
        make_trainer(tiny_config(LogWrapper(Relay())))
    for changes, problem in [
        ({"algorithm": "a3c"}, "with one agent"),
        ({"algorithm": "MAPPO"}, "privileged_critic=True"),
        ({"randomize": {"g": (1, 2)}}, "with one agent"),
    ]:
        with pytest.raises(ValueError, match=problem):
            make_trainer(tiny_config(Relay(), **changes))
    with pytest.raises(ValueError, match="of one agent"):
        rewards.record(tiny_config(Relay()), lambda *_: 0, KEY)


@pytest.mark.slow
def test_it_works_from_the_command_line_to_an_export(tmp_path):
    flags = "--privileged-critic --total-timesteps 2048"
    main(["train", "jaxmarl/mpe_simple_spread_v3", *flags.split(), "--out", str(tmp_path)])
    runs.resume(tmp_path, total_timesteps=4096)
    assert runs.evaluate(tmp_path, num_episodes=2).lengths.tolist() == [[26, 26]]
    assert runs.render(tmp_path, max_steps=2).exists()
    exported = jax.export.deserialize(runs.export(tmp_path).read_bytes())
    assert exported.call(
        {"obs": np.ones((3, 18), "f"), "agent": np.arange(3, dtype="i")}
    ).shape == (3,)
