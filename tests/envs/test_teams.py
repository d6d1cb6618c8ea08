"""Several agents, through JaxMARL."""

import jax
import jax.numpy as jnp
import jaxmarl
import numpy as np
import pytest
from jaxmarl.environments import spaces
from jaxmarl.wrappers.baselines import LogWrapper

from purejaxppo import (
    GRU,
    Config,
    load_policy,
    make_sharded_trainer,
    make_train,
    make_trainer,
    rewards,
    runs,
)
from purejaxppo.cli import main
from purejaxppo.envs import env_of
from purejaxppo.envs.suites import by_name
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


@pytest.mark.slow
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


@pytest.mark.slow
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


def played(env, actions):
    """The outcomes of these rows of actions, from a reset."""
    rows = env.agents

    def step(envs, action):
        return env.step(keys(rows), envs, action, None)

    return jax.jit(lambda: jax.lax.scan(step, env.reset(keys(rows), None), actions)[1])()


class Race(jaxmarl.environments.MultiAgentEnv):
    """An agent is done once it has played 1. `prize` is paid at the limit."""

    def __init__(self, prize=0.0):
        super().__init__(2)
        self.max_steps, self.prize = 2, prize
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(2))

    def reset(self, key):
        return dict.fromkeys(self.agents, jnp.ones(1)), (jnp.int32(0), jnp.zeros(2, bool))

    def step_env(self, key, state, actions):
        time, home = state[0] + 1, state[1] | (jnp.array([*actions.values()]) == 1)
        is_late = time >= self.max_steps
        dones = dict(zip(self.agents, home | is_late, strict=True))
        paid = dict.fromkeys(self.agents, self.prize * is_late)
        dones["__all__"] = home.all() | is_late
        return self.reset(key)[0], (time, home), paid, dones, {}


@pytest.mark.parametrize(
    ("prize", "last_actions", "end", "final_obs"),
    [
        (0.0, [0, 0], "truncated", [1, 1]),
        (0.0, [1, 0], "truncated", [0, 1]),  # the first has nothing more to gain
        (0.0, [1, 1], "terminated", [1, 1]),
        (5.0, [0, 0], "terminated", [1, 1]),
    ],
)
def test_only_the_time_limit_truncates_on_the_last_step(prize, last_actions, end, final_obs):
    env = env_of(Config(env=Race(prize)))
    outcome = played(env, jnp.array([[0, 0], last_actions]))
    assert getattr(outcome, end).tolist() == outcome.ended.tolist() == [[False] * 2, [True] * 2]
    assert not (outcome.terminated & outcome.truncated).any()
    assert env.observations.unflatten(outcome.next_obs)["obs"][1, :, 0].tolist() == final_obs


@pytest.mark.parametrize("flag", ["truncation", "truncated"])
def test_a_team_can_flag_its_time_limit(flag):
    class Flagged(Relay):
        def step_env(self, key, time, actions):
            *outcome, dones, _ = super().step_env(key, time, actions)
            return *outcome, dones, {flag: {"short": False, "long": dones["__all__"]}}

    env = env_of(Config(env=Flagged(length=3, max_steps=None)))
    outcome = played(env, jnp.zeros((3, 2), int))
    assert outcome.truncated[:, 1].tolist() == [False, False, True]
    assert not outcome.terminated.any()
    final_obs = env.observations.unflatten(outcome.next_obs)["obs"]
    assert final_obs[2].tolist() == [[0, 0], [-4, 7]]


@pytest.mark.filterwarnings("ignore:MABrax")
def test_mabrax_is_truncated_with_its_final_observation():
    """Brax's `fast` has no physics: a push adds 0.02 to the speed, its second feature."""
    speed, push = ({"a": jnp.array([x]), "b": jnp.array([x])} for x in (1, 0))
    own = jaxmarl.environments.mabrax.MABraxEnv(
        "fast", 3, agent_obs_mapping=speed, agent_action_mapping=push
    )
    env = env_of(Config(env=own))
    outcome = played(env, jnp.ones((6, 2, 1)))
    assert env.time_limit == 3
    assert not outcome.terminated.any()
    assert outcome.truncated[:, 0].tolist() == [False, False, True] * 2
    final_obs = env.observations.unflatten(outcome.next_obs)["obs"]
    assert_close(final_obs[:, 0, 0], np.array([0.02, 0.04, 0.06] * 2))


class Echo:
    """This has JaxMARL's interface without its base class. Each agent sees its last action."""

    def __init__(self, *action_spaces, mask=None, listed=None):
        self.agents, self.mask = ["a", "b"], mask
        self.action_space = dict(zip(self.agents, action_spaces, strict=True)).get
        if listed is not None:
            self.get_avail_actions = lambda state: dict.fromkeys(self.agents, listed)

    def reset(self, key):
        actions = {name: jnp.zeros(self.action_space(name).shape) for name in self.agents}
        return self.step_env(key, jnp.int32(0), actions)[:2]

    def step(self, key, state, actions):
        raise AssertionError("a copied base class resets here, which the trainer does itself")

    def step_env(self, key, state, actions):
        obs = {name: jnp.ravel(action).astype(float) for name, action in actions.items()}
        if self.mask is not None:
            obs = {name: {"action": x, "action_mask": self.mask} for name, x in obs.items()}
        dones = dict.fromkeys([*self.agents, "__all__"], False)
        return obs, state, dict.fromkeys(self.agents, 0.0), dones, {}


def policy_and_echo(env):
    """An untrained policy's actions, and what each agent was given: `[100, agents, ...]`."""
    trainer = make_trainer(tiny_config(env, kernel="xla"))
    spec = trainer.env

    def act(key):
        envs = spec.reset(keys(200), None)
        policy = trainer.policy(trainer.init(key))
        obs = spec.observations.unflatten(envs.obs)
        actions, inner = policy.act(obs, key), policy.replace(action_array=None).act(obs, key)
        envs, _ = spec.step(keys(200), envs, inner, None)
        return actions, spec.observations.unflatten(envs.obs)["obs"]

    return jax.tree.map(lambda x: np.reshape(x, (100, 2, -1)), jax.jit(act)(KEY))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "masks", "legal"),
    [
        (spaces.Discrete(3), {"mask": np.array([1, 0, 1])}, {(0,), (2,)}),
        (spaces.MultiDiscrete([3, 2]), {"mask": np.array([1, 0, 1, 0, 1])}, {(0, 1), (2, 1)}),
        (spaces.MultiDiscrete([2, 2]), {"listed": np.array([[0, 1], [1, 1]])}, {(1, 0), (1, 1)}),
        (spaces.MultiDiscrete([3, 2]), {"listed": (np.eye(3)[2], np.ones(2))}, {(2, 0), (2, 1)}),
    ],
)
def test_a_policy_takes_the_legal_actions_and_no_others(space, masks, legal):
    actions, given = policy_and_echo(Echo(space, space, **masks))
    parts = len(next(iter(legal)))
    assert actions.tolist() == given[..., :parts].tolist()
    assert set(map(tuple, given[..., :parts].reshape(-1, parts).tolist())) == legal


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [(2.0, 6.0), (-np.inf, np.inf), (0.0, np.inf)])
def test_box_actions_that_differ_only_in_size_are_usable_as_they_are(bounds):
    actions, given = policy_and_echo(Echo(spaces.Box(*bounds, (1,)), spaces.Box(*bounds, (3,))))
    assert np.isfinite(given).all()
    assert bounds[0] <= actions.min() < actions.max() <= bounds[1]
    assert_close((given[:, 0, 0], given[:, 1]), (actions[:, 0, 0], actions[:, 1]))


@pytest.mark.slow
@pytest.mark.parametrize("high", [20.0, np.inf])
def test_a_policy_gives_each_agent_box_actions_in_its_own_bounds(high, tmp_path):
    env = Echo(spaces.Box(2, 6, (1,)), spaces.Box(0, high, (3,)))
    actions, given = policy_and_echo(env)
    assert_close((given[:, 0, 0], given[:, 1]), (actions[:, 0, 0], actions[:, 1]), atol=1e-5)
    assert 2 <= actions[:, 0, 0].min() < 3 < actions[:, 0, 0].max() <= 6

    trainer = make_trainer(tiny_config(env))
    state = jax.jit(trainer.init)(KEY)
    trainer.policy(state).save(tmp_path / "team.npz")
    policy = load_policy(tmp_path / "team.npz")
    policy.export(tmp_path / "team.onnx")  # which checks it against the policy
    greedy = policy.act(policy.observations.unflatten(state.envs.obs))
    centre = 10 if high == 20 else 0
    assert_close(greedy[:2], np.array([[4, 0, 0], [centre] * 3]), atol=0.5)


def test_a_map_or_a_layout_goes_by_its_name():
    for argument in ("scenario", "map_name"):
        assert by_name("jaxmarl/SMAX", {argument: "5m_vs_6m"}).num_enemies == 6
    with pytest.raises(ValueError, match="Did you mean '2s3z'"):
        by_name("jaxmarl/SMAX", {"scenario": "2s3"})
    with pytest.raises(ValueError, match="Did you mean 'cramped_room'"):
        by_name("jaxmarl/overcooked", {"layout": "cramped"})


@pytest.mark.slow
def test_discrete_jaxnav_has_no_mask():
    kwargs = {"num_agents": 2, "act_type": "Discrete"}
    env = env_of(Config(env="jaxmarl/jaxnav", env_kwargs=kwargs))
    assert env.default_actions.size == 15
    assert not any(field.is_mask for field in env.observations.fields)


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match="wrapped in LogWrapper"):
        make_trainer(tiny_config(LogWrapper(Relay())))

    class Shaped(Relay):
        def step(self, *arguments):
            raise AssertionError("the trainer would never call it")

    with pytest.raises(ValueError, match="whole task in step_env"):
        make_trainer(tiny_config(Shaped()))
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
