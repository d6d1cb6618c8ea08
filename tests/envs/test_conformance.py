"""Every adapter is its suite.

From the same start and actions, the `EnvSpec` that the trainer steps and the suite's own API give
the same observations, rewards, masks and ends, through an episode's end. The suite allows every
action that is sampled. `--all-names` plays every name, and not only the sample.
"""

from fnmatch import fnmatchcase
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import Config
from purejaxppo.agent.distributions import masked
from purejaxppo.core.types import ActorOutput
from purejaxppo.envs import env_of
from tests.envs.oracles import ORACLES, Brax, JaxMARL
from tests.helpers import keys, pick

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Brax System", "ignore:MABrax", "ignore:.*is out of date"),
]

BOTH, TERMINATES, TRUNCATES = {"terminated", "truncated"}, {"terminated"}, {"truncated"}
# A name, its env_kwargs, and the kinds of end that its random episodes must show.
SAMPLE = [
    ("gymnax/CartPole-v1", {}, TERMINATES),
    ("gymnax/Pendulum-v1", {}, TRUNCATES),
    ("gymnax/DiscountingChain-bsuite", {}, TERMINATES),
    ("brax/inverted_pendulum", {"backend": "spring"}, TERMINATES),
    ("playground/PendulumSwingup", {}, TRUNCATES),
    ("jumanji/Snake-v1", {"time_limit": 9}, TERMINATES),
    ("jumanji/Minesweeper-v0", {}, TERMINATES),
    ("jumanji/LevelBasedForaging-v0", {"time_limit": 9}, TRUNCATES),
    pytest.param("navix/Navix-Empty-5x5-v0", {}, BOTH, marks=pytest.mark.every_python),
    ("craftax/Craftax-Classic-Symbolic-v1", {}, BOTH),
    ("xminigrid/XLand-MiniGrid-R1-9x9", {}, BOTH),
    ("pgx/leduc_holdem", {}, TERMINATES),
    ("pgx/minatar-breakout", {}, TERMINATES),
    ("jaxmarl/MPE_simple_speaker_listener_v4", {}, TRUNCATES),
    ("jaxmarl/MPE_simple_speaker_listener_v4", {"action_type": "Continuous"}, TRUNCATES),
    ("jaxmarl/switch_riddle", {}, BOTH),
    ("jaxmarl/hanabi", {"num_colors": 2, "hand_size": 2}, TERMINATES),
    ("gymnasium/Taxi-v4", {}, TRUNCATES),
    ("gymnasium/CartPole-v1", {"max_episode_steps": 20}, BOTH),
]
# Beside every name's defaults.
VARIANTS = [
    ("jaxmarl/HeuristicEnemySMAX", {"scenario": "3m", "max_steps": 20}, BOTH),
    ("jaxmarl/jaxnav", {"num_agents": 2, "act_type": "Discrete", "max_steps": 30}, TRUNCATES),
    ("jaxmarl/SMAX", {"action_type": "continuous"}, set()),
    ("jumanji/SearchAndRescue-v0", {"time_limit": 4}, TERMINATES),
]
NEEDED_KWARGS = {
    "jaxmarl/jaxnav": {"num_agents": 2},
    **{f"jaxmarl/{name}": {"episode_length": Brax.steps} for name in JaxMARL.MABRAX},
}
SKIPPED = {
    "gymnax/MNISTBandit-bsuite": "it downloads its data",
    "jumanji/Sokoban-v0": "it downloads its levels",
    "brax/swimmer": "Brax itself can't step it under this JAX",
    "pgx/sparrow_mahjong": "games for three are refused",
    "jaxmarl/storm*": "it is refused, as it doesn't follow JaxMARL's interface",
    "jaxmarl/LearnedPolicyEnemySMAX": "it needs a trained enemy",
    "jaxmarl/JaxRobotarium*": "it needs jaxrobotarium, which no extra installs",
    "gymnasium/Gym*Environment-v0": "it only says to install shimmy",
}
MOST_STEPS = 5000


def pytest_generate_tests(metafunc):
    cases = list(SAMPLE)
    if metafunc.config.getoption("--all-names"):
        cases += VARIANTS
        for suite in ORACLES:
            names = import_module(f"purejaxppo.envs.suites.{suite}").names()
            cases += [(f"{suite}/{name}", {}, set()) for name in names]
    metafunc.parametrize(("name", "kwargs", "ends"), cases, ids=_as_id)


def _as_id(value):
    return value if isinstance(value, str) else "+".join(sorted(value))


def test_an_adapter_is_its_suite(name, kwargs, ends, monkeypatch, request):
    if reason := why_skipped(name):
        pytest.skip(f"{name}: {reason}")
    if request.config.getoption("--all-names"):
        request.addfinalizer(jax.clear_caches)  # or the programs would fill the memory
    suite, _, own_name = name.partition("/")
    kwargs = NEEDED_KWARGS.get(name, {}) | kwargs
    if suite == "gymnasium":
        seen = play_on_host(own_name, kwargs, monkeypatch)
    else:
        kwargs |= ORACLES[suite].limit or {}
        oracle = ORACLES[suite](own_name, **kwargs)
        given = {"env": name.removeprefix("gymnax/"), "env_kwargs": kwargs}
        given = {"env": oracle.given} if hasattr(oracle, "given") else given
        seen = play(env_of(Config(**given, env_params=oracle.env_params)), oracle)
    assert seen >= ends


def why_skipped(name):
    suite, _, own_name = name.partition("/")
    if suite == "playground":
        from mujoco_playground import dm_control_suite

        if own_name not in dm_control_suite.ALL_ENVS:
            return "it downloads its robot's model"
    return next((why for pattern, why in SKIPPED.items() if fnmatchcase(name, pattern)), None)


def play(env, oracle):
    """Compare each environment's first episode, and return the kinds of end that there were."""
    count, params = oracle.envs, env.params(None)
    assert oracle.choices in (None, env.default_actions.size)

    def by_env(rows):
        """The trainer has a row for each agent, and a team's oracle has an axis for them."""
        shape = (count, env.agents) if isinstance(oracle, JaxMARL) else (count,)
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), rows)

    @jax.jit
    def our_reset(key):
        starts = jax.random.split(key, count)
        envs = env.reset(starts.repeat(env.agents), params)
        return envs, by_env(env.observations.unflatten(envs.obs)), jax.random.key_data(starts)

    @jax.jit
    def our_step(envs, time):
        action_key, key = jax.random.split(jax.random.key(time))
        action, own = sampled(env, envs.obs, action_key), jax.random.split(key, count)
        envs, outcome = env.step(own.repeat(env.agents), envs, action, params, restart=False)
        observations = map(env.observations.unflatten, (outcome.next_obs, envs.obs))
        return envs, *by_env((action, outcome, *observations)), jax.random.key_data(own)

    envs, obs, key_data = our_reset(jax.random.key(0))
    state, expected = jax.jit(jax.vmap(oracle.reset))(key_data)
    playing, their_step, seen = np.ones(count, bool), jax.jit(jax.vmap(oracle.play)), set()
    assert_same(obs, expected.obs, playing, oracle.tolerance, "the first observation")
    for time in range(1, MOST_STEPS + 1):
        envs, action, outcome, final_obs, obs, key_data = our_step(envs, time)
        state, expected, is_legal = their_step(key_data, state, action)
        outcome, expected, is_legal = jax.device_get((outcome, expected, is_legal))
        assert is_legal[playing].all(), f"an illegal action at step {time}"
        ours, theirs = compared(outcome, final_obs), compared(expected, expected.obs)
        if expected.side is not None:
            ours["side"], theirs["side"] = outcome.next_side, expected.side
        assert_same(ours, theirs, playing, oracle.tolerance, f"step {time}")
        ended = {x: theirs[x].reshape(count, -1).all(1) & playing for x in BOTH}
        assert time <= (env.time_limit or time), "an episode is longer than time_limit"
        assert time == env.time_limit or not ended["truncated"].any(), "time_limit is not the limit"
        seen |= {kind for kind in BOTH if ended[kind].any()}
        playing &= ~ended["terminated"] & ~ended["truncated"]
        assert_same(obs, expected.obs, playing, oracle.tolerance, f"the input after step {time}")
        if not playing.any():
            break
    assert seen, "no episode ended"
    return seen


def play_on_host(name, kwargs, monkeypatch, count=2, episodes=3):
    """Compare several episodes of each environment, and so the resets between them too."""
    import gymnasium

    try:
        oracles = [ORACLES["gymnasium"](name, **kwargs) for _ in range(count)]
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        pytest.skip(f"gymnasium/{name}: Gymnasium can't build it here: {str(error)[:70]}")
    if not oracles[0].env.spec.max_episode_steps:
        kwargs = kwargs | {"max_episode_steps": 100}
        oracles = [ORACLES["gymnasium"](name, **kwargs) for _ in range(count)]
    env, seeds = env_of(Config(env=f"gymnasium/{name}", env_kwargs=kwargs)), []
    reset = gymnasium.wrappers.OrderEnforcing.reset

    def noting_seeds(self, *, seed=None, options=None):
        seeds.append(seed)
        return reset(self, seed=seed, options=options)

    with monkeypatch.context() as patch:
        patch.setattr(gymnasium.wrappers.OrderEnforcing, "reset", noting_seeds)
        envs = jax.block_until_ready(env.reset(keys(count), None))
    expected = [oracle.reset(seed) for oracle, seed in zip(oracles, seeds[-count:], strict=True)]

    @jax.jit
    def our_step(envs, time):
        action = sampled(env, envs.obs, jax.random.key(time))
        after, outcome = env.step(keys(count), envs, action, None)
        return (
            after,
            action,
            outcome,
            *map(env.observations.unflatten, (envs.obs, outcome.next_obs)),
        )

    seen, lengths = [], np.zeros(count, int)
    for time in range(1, MOST_STEPS + 1):
        envs, *results = our_step(envs, time)
        lengths += 1
        for row, oracle in enumerate(oracles):
            action, outcome, obs, final_obs = pick(results, row)
            assert_same(obs, expected[row].obs, ..., 1e-5, f"the input to step {time}")
            expected[row], is_legal = oracle.play(action)
            assert is_legal, f"an illegal action at step {time}"
            theirs = compared(expected[row], expected[row].obs)
            assert_same(compared(outcome, final_obs), theirs, ..., 1e-5, f"step {time}")
            assert lengths[row] == env.time_limit or not theirs["truncated"]
            if kinds := [kind for kind in BOTH if theirs[kind]]:
                seen, expected[row], lengths[row] = seen + kinds, oracle.reset(), 0
        if len(seen) >= count * episodes or (seen and time > 1000):
            break
    assert seen, "no episode ended"
    return set(seen)


def sampled(env, obs, key):
    """An untrained policy's actions, as the environment gets them. Many are beyond a Box."""
    actions, rows = env.default_actions, len(obs[0])
    zeros = jnp.zeros((rows, actions.size))
    actor = ActorOutput(masked(zeros, env.observations.mask(obs)), zeros)
    return actions.to_env(actions.sample(actor, actions.noise(key, (rows,))))


def compared(step, obs):
    """Where an end is of both kinds, the termination counts."""
    terminated, truncated = np.asarray(step.terminated, bool), np.asarray(step.truncated, bool)
    ends = {"terminated": terminated, "truncated": truncated & ~terminated}
    return {"obs": obs, "reward": step.reward, **ends}


def assert_same(ours, theirs, rows, tolerance, what):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs), what
    pairs = zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True)
    for (path, our), their in pairs:
        our, their = np.asarray(our)[rows], np.asarray(their)[rows]
        if our.size != their.size or not np.array_equal(our.ravel(), their.ravel()):
            np.testing.assert_allclose(
                our.astype(float).squeeze(),
                their.astype(float).squeeze(),
                rtol=tolerance,
                atol=tolerance,
                equal_nan=False,
                err_msg=f"{what}: {jax.tree_util.keystr(path)}",
                strict=True,
            )
