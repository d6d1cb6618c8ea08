"""Actions that are a Dict or a Tuple of Discrete and Box."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

from purejaxppo import (
    Config,
    Distill,
    Symmetry,
    load_checkpoint,
    load_policy,
    make_train,
    make_trainer,
    rewards,
    save_checkpoint,
)
from purejaxppo.core.types import ActorOutput
from purejaxppo.envs.spaces import Box, Discrete, read_actions
from tests.helpers import assert_close, assert_same_bits, recorded_updates, tiny_config

KEY = jax.random.key(0)
SPACE = {"tool": Discrete(3, start=1), "arm": (Box(0.0, 4.0, (2,)), Discrete(2))}


class Workshop:
    """One step. The cue names the tool and where to put the arm, and tool 3 is never legal."""

    auto_reset = False

    def __init__(self, masks=None):
        self.masks = masks or {"tool": jnp.array([True, True, False])}

    def observation_space(self, params):
        masks = jax.tree.map(lambda x: Box(0, 1, x.shape), self.masks)
        return {"cue": Box(0.0, 1.0, (1,)), "action_mask": masks}

    def action_space(self, params):
        return SPACE

    def reset(self, key, params):
        cue = jax.random.bernoulli(key).astype(jnp.float32)
        return {"cue": cue[None], "action_mask": self.masks}, cue

    def step(self, key, cue, action, params):
        (place, grip), tool = action["arm"], action["tool"]
        reward = (tool == 1 + cue) + 1.0 * grip - jnp.abs(place - (1 + 2 * cue)).mean()
        obs = {"cue": cue[None], "action_mask": self.masks}
        return obs, cue, jnp.where(tool == 3, jnp.nan, reward), True, False, {}


class HostWorkshop(gymnasium.Env):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Dict(
        [
            ("tool", spaces.Discrete(3, start=1)),
            ("arm", spaces.Tuple([spaces.Box(0, 4, (2,), np.float64), spaces.MultiBinary(2)])),
            ("gears", spaces.MultiDiscrete([[2, 3]])),
        ]
    )

    def info(self):
        return {
            "action_mask": {
                "tool": np.int8([1, 1, 0]),
                "arm": None,
                "gears": np.eye(5)[0] + np.eye(5)[4],
            }
        }

    def reset(self, *, seed=None, options=None):
        return np.float32([0.5]), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        assert action["tool"] != 3
        assert action["gears"].tolist() == [[0, 2]]
        return np.float32([0.5]), float(action["arm"][1].sum()), True, False, self.info()


def actor(means, stds, grip, tool):
    """The outputs are in the order arm[0], arm[1], tool. A NaN would show a misread `log_std`."""
    location = jnp.array([*means, *np.log(grip), *np.log(tool)])
    return ActorOutput(location, jnp.array([*np.log(stds), *[np.nan] * 5]))


FIRST = actor([0.5, -1.0], [2.0, 0.25], [0.25, 0.75], [0.5, 0.3, 0.2])
SECOND = actor([0.0, 1.0], [1.0, 0.5], [0.5, 0.5], [0.1, 0.1, 0.8])


def test_the_joint_log_probability_entropy_and_kl_are_the_sums_of_the_parts():
    actions, sample = read_actions(SPACE), jnp.array([1.0, -0.5, 1, 2])
    normal = stats.norm([0.5, -1.0], [2.0, 0.25])
    assert_close(actions.log_prob(FIRST, sample), normal.logpdf([1, -0.5]).sum() + np.log(0.15))
    discrete = stats.entropy([0.25, 0.75]) + stats.entropy([0.5, 0.3, 0.2])
    assert_close(actions.entropy(FIRST), normal.entropy().sum() + discrete)
    # log(s2 / s1) + (s1^2 + (m1 - m2)^2) / (2 s2^2) - 1/2, for each dimension.
    of_normals = np.log(0.5) + 4.25 / 2 - 0.5 + np.log(2) + 4.0625 / 0.5 - 0.5
    of_grip = stats.entropy([0.25, 0.75], [0.5, 0.5])
    of_tool = stats.entropy([0.5, 0.3, 0.2], [0.1, 0.1, 0.8])
    assert_close(actions.kl(FIRST, SECOND), of_normals + of_grip + of_tool)
    assert_close(actions.to_env(sample), {"arm": (np.array([4.0, 1.0]), 1), "tool": 3})


def test_the_parts_are_sampled_independently_with_their_own_chances():
    actions, count = read_actions(SPACE), 20_000
    batch = jax.tree.map(lambda x: jnp.tile(x, (count, 1)), FIRST)
    samples = np.asarray(actions.sample(batch, actions.noise(KEY, (count,))))
    assert_close(samples.mean(0), np.array([0.5, -1, 0.75, 0.7]), atol=0.04)
    assert_close(samples[:, :2].std(0), np.array([2, 0.25]), rtol=0.03)
    assert_close(np.corrcoef(samples.T), np.eye(4), atol=0.03)
    assert actions.sample(FIRST, 0.0).tolist() == [0.5, -1, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"squash_actions": True, "kernel": "xla"}])
def test_it_learns_every_part_and_the_policy_survives_its_files(changes, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    settings = {"num_steps": 16, "learning_rate": 0.01, "total_timesteps": 16_000, "ent_coef": 0}
    config = Config(env=Workshop(), hidden_sizes=(16,), eval_every=100, **settings | changes)
    state, metrics = jax.jit(make_train(config))(KEY)
    assert metrics["skipped_steps"].sum() == 0
    policy = make_trainer(config).policy(state)
    obs = {"cue": np.float32([[0], [1]]), "action_mask": {"tool": np.array([[True] * 3] * 2)}}
    obs["action_mask"]["tool"][:, 2] = False
    expected = {"arm": (np.array([[1, 1], [3, 3]]), np.array([1, 1])), "tool": np.array([1, 2])}
    assert_close(policy.act(obs), expected, atol=0.2)

    policy.save(tmp_path / "policy.npz")
    loaded = load_policy(tmp_path / "policy.npz")
    assert_same_bits(loaded.act(obs, KEY), policy.act(obs, KEY))
    assert make_trainer(config).evaluate(loaded, KEY).returns.mean() > 1.8
    save_checkpoint(tmp_path / "saved", config, state)
    assert_same_bits(load_checkpoint(tmp_path / "saved", config)[1].params, state.params)

    policy.export(tmp_path / "policy.stablehlo")
    exported = jax.export.deserialize(bytearray((tmp_path / "policy.stablehlo").read_bytes()))
    assert_close(exported.call(obs), policy.act(obs))
    policy.export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    inputs = {"obs.cue": obs["cue"], "obs.action_mask.tool": obs["action_mask"]["tool"]}
    found = session.run(["action.arm.0", "action.arm.1", "action.tool"], inputs)
    assert_close(found, jax.tree.leaves(policy.act(obs)), atol=1e-5)


@pytest.mark.slow
def test_the_first_ratio_is_one_and_a_mask_holds_only_its_own_part():
    masks = {"arm": {1: jnp.array([False, True])}, "tool": jnp.array([True, True, False])}
    config = tiny_config(Workshop(masks), update_epochs=1, num_minibatches=1, network="gru")
    (update,) = recorded_updates(config, 1)
    assert abs(update.metrics["approx_kl"]) < 1e-9
    taken = update.rollout.action.reshape(-1, 4)
    assert (set(taken[:, 2]), set(taken[:, 3])) == ({1}, {0, 1})
    # Two standard normals, a choice of one, and a choice of two.
    assert_close(update.metrics["entropy"], np.log(2 * np.pi * np.e) + np.log(2), atol=1e-3)


@pytest.mark.slow
def test_gymnasium_gets_legal_actions_in_the_form_of_its_space(tmp_path):
    config = tiny_config(HostWorkshop(), total_timesteps=640, learning_rate=0.03)
    trainer = make_trainer(config)
    trainer.policy(jax.jit(make_train(config))(KEY).state).save(tmp_path / "policy.npz")
    policy, env = load_policy(tmp_path / "policy.npz"), HostWorkshop()
    obs, info = env.reset()
    action = jax.device_get(policy.act({"obs": obs, **info}))
    assert env.step(action)[1] == 2
    assert trainer.evaluate(policy, KEY, 4).returns.tolist() == [2] * 4


@pytest.mark.parametrize(
    ("masks", "problem"),
    [
        ({"tol": jnp.ones(3)}, r"mask of no part.*action\['arm'\]\[1\], action\['tool'\]"),
        ({"tool": jnp.ones(2)}, r"has 2 entries, but action\['tool'\] has 3"),
        ((jnp.ones(2), jnp.ones(3)), "mask of no part"),  # a dict's parts have no one order
    ],
)
def test_a_mask_that_fits_no_part_is_refused(masks, problem):
    with pytest.raises(ValueError, match=problem):
        make_trainer(tiny_config(Workshop(masks)))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"distribution": "beta"}, "is for Box actions"),
        ({"algorithm": "q_learning"}, "one Discrete action space"),
        ({"extensions": [Symmetry(lambda x: x, lambda x: x)]}, "no mix"),
    ],
)
def test_what_is_for_one_kind_of_action_says_so(changes, problem):
    with pytest.raises(ValueError, match=problem):
        make_trainer(tiny_config(Workshop(), **changes))


@pytest.mark.slow
def test_a_teacher_can_be_distilled_but_not_recorded():
    config = tiny_config(Workshop(), learning_rate=0)
    teacher = make_trainer(config).policy(jax.jit(make_trainer(config).init)(KEY))
    with pytest.raises(ValueError, match="Demonstrations"):
        rewards.record(config, teacher, KEY, max_steps=1)
    train = jax.jit(jax.vmap(make_train(config.replace(extensions=[Distill(teacher)]))))
    same, other = train(jnp.stack([KEY, jax.random.key(1)])).metrics["distill/kl"][:, 0]
    assert abs(same) < 1e-7 < other
