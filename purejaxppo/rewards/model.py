"""`RewardModel`: a learned reward, which is also the stage that trains on it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxppo.agent.observations import Field
from purejaxppo.agent.policy import Policy
from purejaxppo.agent.policy_files import read_policy, write_policy
from purejaxppo.config import Config
from purejaxppo.core.types import PyTree
from purejaxppo.envs import EnvSpec
from purejaxppo.extensions.update import Update
from purejaxppo.rewards.archives import digest_of
from purejaxppo.rewards.data import Trajectories, Transitions, on_device, time_major, transitions_at
from purejaxppo.rewards.networks import INPUTS, as_scalar_module, layout_of, output
from purejaxppo.rewards.validation import check_layout
from purejaxppo.util.storage import PathLike

_SCORED_AT_ONCE = 256


class RewardModel(struct.PyTreeNode, eq=False):
    """A reward model is a learned reward. As `Config.reward`, it replaces the environment's.

    It comes from `fit_reward_model`, `imitate` or `load_reward_model`, and is a pytree.

    Examples:
        >>> model(obs=jnp.zeros((3, 4)), action=jnp.zeros(3, int)).shape
        (3,)
        >>> train = make_train(config.replace(reward=model))
    """

    _net: Policy
    _termination_reward: Array  # paid on top, where an episode terminates
    _final_only: bool = struct.field(pytree_node=False, default=False)
    _positive: bool = struct.field(pytree_node=False, default=False)  # through softplus

    def __call__(self, obs: PyTree = None, action: PyTree = None, next_obs: PyTree = None) -> Array:
        """Return the reward of one raw transition, or a batch. Leave out what it doesn't read."""
        given = {"obs": obs, "action": action, "next_obs": next_obs}
        if missing := [name for name in self._inputs if given[name] is None]:
            raise ValueError(f"This reward model reads {' and '.join(missing)} as well.")
        value = output(self._net, given)
        return jax.nn.softplus(value) if self._positive else value

    def score(self, trajectories: Trajectories) -> Array:
        """Sum its rewards over each of `N` trajectories, to give an array `[N]`."""
        read: dict[str, list[Field]] = {"obs": [], "actions": []}
        for field in self._net.observations.fields:
            root = "actions" if field.path[0] == "action" else "obs"
            read[root].append(replace(field, path=field.path[1:]))
        check_layout(trajectories, read, "reward model")
        data = on_device(trajectories)
        index = jnp.arange(len(data.lengths))
        return jax.lax.map(
            lambda one: self._scores(data, one[None])[0], index, batch_size=_SCORED_AT_ONCE
        )

    def save(self, path: PathLike) -> None:
        """Write one file, for `load_reward_model`. Of your own network, only the name."""
        if self._termination_reward.ndim:
            raise ValueError(
                "This is a batch of models. Pick one: jax.tree.map(lambda x: x[0], _)."
            )
        role = {"final_only": self._final_only, "positive": self._positive}
        write_policy(
            Path(path), self._net, role | {"termination_reward": float(self._termination_reward)}
        )

    @property
    def _inputs(self) -> list[str]:
        return [x for x in INPUTS if any(x == y.path[0] for y in self._net.observations.fields)]

    def _rewards(self, transitions: Transitions) -> Array:
        rewards = self(*map(transitions.get, INPUTS))
        rewards = jnp.where(transitions["ended"], rewards, 0) if self._final_only else rewards
        return rewards + jnp.where(transitions["terminated"], self._termination_reward, 0)

    def _scores(self, data: Trajectories, index: Array) -> Array:
        if self._final_only:
            return self._rewards(transitions_at(data, index, data.lengths[index] - 1))
        transitions, real = time_major(data, index)
        return self._rewards(transitions).sum(0, where=real)

    def content_digest(self) -> str:
        return digest_of(self)

    def make_stage(self, config: Config, env: EnvSpec) -> "Frozen":
        def sizes(observations: Any) -> dict[str, Any]:
            return {
                ".".join(map(str, x.path)): x.categories or x.shape for x in observations.fields
            }

        read, offered = sizes(self._net.observations), sizes(layout_of(env, self._inputs))
        if read != offered:
            raise ValueError(f"The reward model reads {read}, but this environment has {offered}.")
        if self._termination_reward.ndim:
            raise ValueError("reward is a batch of models. Build the Config inside jax.vmap.")
        return Frozen(self)


def load_reward_model(path: PathLike, *, network: Any = None) -> RewardModel:
    """Read what `RewardModel.save` wrote.

    Args:
        path: The `.npz` file.
        network: Your own network, if it has one, as you gave it before.

    Examples:
        >>> model.save("reward.npz")
        >>> rewards.load_reward_model("reward.npz").score(demonstrations).shape
        (10,)
    """
    fields, role = read_policy(Path(path), as_scalar_module(network))
    if role is None:
        raise ValueError(f"{path} is a policy, not a reward model. Use load_policy.")
    paid = jnp.float32(role["termination_reward"])
    return RewardModel(Policy(**fields), paid, role["final_only"], role["positive"])


def transitions_of(update: Update) -> Transitions:
    """Return the steps as the environment saw them, and without its rewards."""
    return {
        "obs": update.obs,
        "action": update.policy.actions.to_env(update.action),
        "next_obs": update.next_obs,
        "ended": update.ended,
        "terminated": update.terminated,
    }


class Frozen:
    """The extension that pays a model's rewards. Its state is the model."""

    def __init__(self, model: RewardModel) -> None:
        self._model = model

    def init(self, update: Update) -> dict[str, Any]:
        return {"state": self._model}

    def after_rollout(self, update: Update) -> dict[str, Any]:
        return paid_by(update.state, update)


def paid_by(model: RewardModel, update: Update) -> dict[str, Any]:
    rewards = model._rewards(transitions_of(update))
    return {"reward": rewards, "metrics": {"learned_reward": update.mean(rewards)}}
