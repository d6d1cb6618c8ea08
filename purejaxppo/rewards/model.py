"""`RewardModel`, and the extension that trains an agent on a frozen one."""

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
    """A learned reward function. As `Config.reward`, it replaces the environment's reward.

    Get one from `fit_reward_model`, `imitate` or `load_reward_model`. It is a pytree, so it can be
    passed through `jit` and `vmap`.

    Examples:
        >>> reward_model(obs=jnp.zeros((3, 4)), action=jnp.zeros(3, int)).shape
        (3,)
        >>> train = make_train(config.replace(reward=reward_model))
    """

    net: Policy
    termination_reward: Array  # added at a step that terminates the episode
    final_only: bool = struct.field(pytree_node=False, default=False)  # reward only the last step
    positive: bool = struct.field(pytree_node=False, default=False)  # apply softplus

    def __call__(self, obs: PyTree = None, action: PyTree = None, next_obs: PyTree = None) -> Array:
        """Compute the reward of one transition, or of a batch. Omit what the model doesn't read.

        Args:
            obs: The raw observation before the action.
            action: The action, as the environment receives it.
            next_obs: The raw observation after the action.

        Returns:
            The rewards, with the batch axes of the inputs.
        """
        given = {"obs": obs, "action": action, "next_obs": next_obs}
        if missing := [name for name in self._inputs if given[name] is None]:
            raise ValueError(f"This reward model reads {' and '.join(missing)} as well.")
        value = output(self.net, given)
        return jax.nn.softplus(value) if self.positive else value

    def score(self, trajectories: Trajectories) -> Array:
        """Sum the model's rewards over each trajectory.

        Args:
            trajectories: `N` trajectories.

        Returns:
            An array of shape `[N]`.
        """
        read: dict[str, list[Field]] = {"obs": [], "actions": []}
        for field in self.net.observations.fields:
            root = "actions" if field.path[0] == "action" else "obs"
            read[root].append(replace(field, path=field.path[1:]))
        check_layout(trajectories, read, "reward model")
        data = on_device(trajectories)
        index = jnp.arange(len(data.lengths))
        return jax.lax.map(
            lambda one: trajectory_scores(self, data, one[None])[0],
            index,
            batch_size=_SCORED_AT_ONCE,
        )

    def save(self, path: PathLike) -> None:
        """Write the model to a file, for `load_reward_model`.

        Args:
            path: The `.npz` file to write. It holds a custom network's weights, but not its code.
        """
        if self.termination_reward.ndim:
            raise ValueError(
                "This is a batch of models. Pick one: jax.tree.map(lambda x: x[0], _)."
            )
        role = {
            "final_only": self.final_only,
            "positive": self.positive,
            "termination_reward": float(self.termination_reward),
        }
        write_policy(Path(path), self.net, role)

    @property
    def _inputs(self) -> list[str]:
        return [x for x in INPUTS if any(x == y.path[0] for y in self.net.observations.fields)]

    def content_digest(self) -> str:
        return digest_of(self)

    def make_stage(self, config: Config, env: EnvSpec) -> "_FrozenStage":
        def sizes(observations: Any) -> dict[str, Any]:
            return {
                ".".join(map(str, x.path)): x.categories or x.shape for x in observations.fields
            }

        read, offered = sizes(self.net.observations), sizes(layout_of(env, self._inputs))
        if read != offered:
            raise ValueError(f"The reward model reads {read}, but this environment has {offered}.")
        if self.termination_reward.ndim:
            raise ValueError("reward is a batch of models. Build the Config inside jax.vmap.")
        return _FrozenStage(self)


def load_reward_model(path: PathLike, *, network: Any = None) -> RewardModel:
    """Read a reward model from a file.

    Args:
        path: An `.npz` file from `RewardModel.save`.
        network: The model's custom network, if it has one, as you gave it when fitting.

    Returns:
        The `RewardModel`.

    Examples:
        >>> reward_model.save("reward.npz")
        >>> rewards.load_reward_model("reward.npz").score(demonstrations).shape
        (10,)
    """
    fields, role = read_policy(Path(path), as_scalar_module(network))
    if role is None:
        raise ValueError(f"{path} is a policy, not a reward model. Use load_policy.")
    bonus = jnp.float32(role["termination_reward"])
    return RewardModel(Policy(**fields), bonus, role["final_only"], role["positive"])


def step_rewards(model: RewardModel, transitions: Transitions) -> Array:
    """Return the rewards that training sees, which take the ends of episodes into account."""
    rewards = model(*map(transitions.get, INPUTS))
    rewards = jnp.where(transitions["ended"], rewards, 0) if model.final_only else rewards
    return rewards + jnp.where(transitions["terminated"], model.termination_reward, 0)


def trajectory_scores(model: RewardModel, data: Trajectories, index: Array) -> Array:
    """Return the total reward of each trajectory in `index`."""
    if model.final_only:
        return step_rewards(model, transitions_at(data, index, data.lengths[index] - 1))
    transitions, valid = time_major(data, index)
    return step_rewards(model, transitions).sum(0, where=valid)


def transitions_of(update: Update) -> Transitions:
    """Return the rollout's transitions as the environment saw them, without its rewards."""
    return {
        "obs": update.obs,
        "action": update.policy.actions.to_env(update.action),
        "next_obs": update.next_obs,
        "ended": update.ended,
        "terminated": update.terminated,
    }


class _FrozenStage:
    """The extension that replaces a rollout's rewards with a model's. Its state is the model."""

    def __init__(self, model: RewardModel) -> None:
        self._model = model

    def init(self, update: Update) -> dict[str, Any]:
        return {"state": self._model}

    def after_rollout(self, update: Update) -> dict[str, Any]:
        return learned_rewards_of(update.state, update)


def learned_rewards_of(model: RewardModel, update: Update) -> dict[str, Any]:
    """Return the result of an `after_rollout` hook that gives the model's rewards."""
    rewards = step_rewards(model, transitions_of(update))
    return {"reward": rewards, "metrics": {"learned_reward": update.mean(rewards)}}
