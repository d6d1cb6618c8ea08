"""Resetting the optimiser, reading the hidden layers, and choosing each episode's parameters."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from jax.flatten_util import ravel_pytree

from examples import plr, redo
from purejaxppo import Range, make_train, make_trainer
from purejaxppo.envs.spaces import Box, Discrete
from tests.helpers import assert_close, assert_same_bits, recorded_updates, tiny_config

KEY = jax.random.key(0)
COLUMNS = np.arange(8) < 3


@dataclass
class Forget:
    mask: Any

    def after_update(self, update):
        return {"reset_optimizer": self.mask}


class LevelParams(struct.PyTreeNode):
    level: float = 0.0
    other: float = 0.0


class Levels:
    """Shows and pays its level, for three steps."""

    auto_reset, default_params = False, LevelParams()

    def observation_space(self, params):
        return Box(-np.inf, np.inf, (1,))

    def action_space(self, params):
        return Discrete(2)

    def reset(self, key, params):
        return jnp.array([params.level]), jnp.int32(0)

    def step(self, key, time, action, params):
        return jnp.array([params.level]), time + 1, params.level, time == 2, False, {}


@dataclass
class Choose:
    field: str = "level"

    def init(self, update):
        return {"state": jnp.float32(10)}

    def at_reset(self, update, drawn):
        return {"env_params": {self.field: update.state + jax.random.uniform(update.key)}}

    def after_update(self, update):
        return {"state": update.state + 10}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "part"),
    [({}, "actor"), ({"optimizer": "muon"}, "actor"), ({"algorithm": "trpo"}, "critic")],
)
def test_only_the_chosen_entries_of_the_optimisers_state_are_reset(changes, part):
    config = tiny_config("CartPole-v1", total_timesteps=32, **changes)

    def moments(chosen):
        mask = {part: {"hidden_0": {"kernel": chosen[None]}}}
        state = make_train(config.replace(extensions=[Forget(mask)]))(KEY).state
        if changes.get("optimizer"):
            return [x for x in jax.tree.leaves(state.opt_state) if x.shape == (4, 8)]
        unravel = ravel_pytree(state.params[part] if changes else state.params)[1]
        trees = map(unravel, (state.opt_state.mean, state.opt_state.mean_square))
        return [(x if changes else x[part])["hidden_0"]["kernel"] for x in trees], state.opt_state

    moments = jax.jit(moments)
    kept, reset = moments(np.zeros(8, bool)), moments(COLUMNS)
    before, after = (x if changes.get("optimizer") else x[0] for x in (kept, reset))
    assert np.all(before[0] != 0)
    assert_same_bits(after[0], np.where(COLUMNS, 0, before[0]))
    if changes.get("optimizer"):
        assert_same_bits(after[1], before[1])  # the critic's
    else:
        assert_same_bits(after[1], np.where(COLUMNS, 0, before[1]))
        assert (kept[1].mean != reset[1].mean).sum() == 4 * 3


@pytest.mark.parametrize(
    ("mask", "problem"),
    [
        ({"actr": True}, "Did you mean 'actor'"),
        ({"actor": {"hidden_0": {"kernel": COLUMNS}}}, "as many axes"),
        ({"actor": 1.0}, "must be booleans"),
    ],
)
def test_a_mask_that_fits_no_parameter_is_refused(mask, problem):
    with pytest.raises(ValueError, match=f"In Forget.after_update.*{problem}"):
        make_trainer(tiny_config("CartPole-v1", extensions=[Forget(mask)]))


@pytest.mark.slow
def test_each_episode_gets_the_values_that_were_chosen_at_its_reset():
    ranges = {"level": Range(0, 1), "other": Range(5, 6)}
    config = tiny_config(Levels(), randomize=ranges, extensions=[Choose()], normalize_reward=False)
    updates = recorded_updates(config.replace(eval_every=1, eval_episodes=4), 2)
    paid = np.concatenate([x.rollout.reward for x in updates])
    # The first episode is drawn before the extension has a state. The third spans two rollouts.
    assert np.floor(paid).T.tolist() == [[0] * 3 + [10] * 6 + [20] * 7] * 4
    assert len(set(paid[:15].ravel())) == 5 * 4
    for update in updates:
        drawn = update.rollout.episode_params
        assert_same_bits(drawn["level"], update.rollout.reward)
        assert_same_bits(drawn["level"], update.rollout.obs[0][..., 0])
        assert np.floor(drawn["other"]).tolist() == [[5] * 4] * 8
        assert 0 < update.metrics["eval_return"] < 3


def test_at_reset_needs_randomize_to_draw_its_fields():
    with pytest.raises(ValueError, match=r"Choose\.at_reset chooses.*randomize="):
        tiny_config(Levels(), extensions=[Choose()])
    config = tiny_config(Levels(), extensions=[Choose("other")], randomize={"level": Range(0, 1)})
    with pytest.raises(ValueError, match=r"at_reset\(update, drawn\).*'other'"):
        make_trainer(config)


@pytest.mark.slow
def test_redo_revives_a_dead_neuron_and_leaves_the_outputs_as_they_were():
    config = tiny_config("CartPole-v1", activation="relu", hidden_sizes=(8, 8), learning_rate=0)
    trainer = make_trainer(config.replace(extensions=[redo.ReDo(threshold=0, every=1)]))
    state = jax.jit(trainer.init)(KEY)
    for part, layer in [("actor", "hidden_0"), ("critic", "hidden_1")]:
        bias = state.params[part][layer]["bias"]
        state.params[part][layer]["bias"] = (bias + 5).at[2].set(-100)
    state.params["actor"]["hidden_1"]["bias"] += 50
    state.params["critic"]["hidden_0"]["bias"] += 0.3
    after, metrics = jax.jit(lambda state: trainer.run(state, 1))(state)

    assert metrics["dormant"][0] >= 2 / 32
    assert after.params["actor"]["hidden_0"]["bias"].tolist() == [5, 5, 0, 5, 5, 5, 5, 5]
    assert not after.params["actor"]["hidden_1"]["kernel"][2].any()
    square = ravel_pytree(after.params)[1](after.opt_state.mean_square)
    assert not square["critic"]["output"]["kernel"][2].any()
    assert square["critic"]["output"]["kernel"][3].all()
    old, new = (trainer.policy(x).replace(return_moments=None) for x in (state, after))
    assert_close(new.value(jnp.full(4, 0.01)), old.value(jnp.full(4, 0.01)))


@pytest.mark.slow
def test_plr_replays_the_level_with_the_largest_value_loss():
    replay = plr.PLR(replay=1.0, temperature=0.01, staleness=0.0)
    config = tiny_config(
        "CartPole-v1",
        randomize=plr.any_level,
        extensions=[replay],
        num_steps=200,
        total_timesteps=800,
    )
    trainer = make_trainer(config)
    state = jax.jit(trainer.init)(KEY)
    state.extensions.common["extensions.plr"]["score"] = jnp.zeros(32).at[3].set(9.0)
    after = jax.jit(lambda state: trainer.run(state, 1))(state).state
    assert_close(after.envs.state.drawn["length"], np.full(4, plr.LEVELS[3]))
    seen = after.extensions.common["extensions.plr"]
    assert 0 < seen["score"][3] < 9
    assert seen["age"][3] == 1 < seen["age"].max()


@pytest.mark.parametrize("example", [plr, redo])
def test_the_examples_are_short_and_use_public_names_alone(example):
    source = Path(example.__file__).read_text()
    assert len(source.splitlines()) < 100
    assert "purejaxppo." not in source
    assert "._" not in source
