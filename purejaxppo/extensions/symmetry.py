"""`Symmetry`: learning from the mirror image of every step too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent import history
from purejaxppo.agent.distributions import BoxActions, MultiDiscreteActions
from purejaxppo.agent.families import space_of
from purejaxppo.agent.mixed import MixedActions
from purejaxppo.agent.observations import Observations
from purejaxppo.core.types import Flat, PyTree
from purejaxppo.extensions.contract import like
from purejaxppo.extensions.update import Update


@dataclass(frozen=True)
class Symmetry:
    """An extension that adds each step's mirror image to the batch (Mittal et al., 2024).

    The task must be symmetric: the mirrored action in the mirrored state must earn the same reward,
    and lead to the mirror image of the next state.

    Args:
        mirror_obs: A function of one step's raw observation, with any action mask and privileged
            part. With `obs_history`, it is applied to each step of the history.
        mirror_action: A function of one action, in the environment's units.

    Examples:
        >>> symmetry = Symmetry(lambda obs: -obs, lambda action: 1 - action)  # for CartPole
        >>> train = make_train(config.replace(extensions=[symmetry]))
    """

    mirror_obs: Callable[[PyTree], PyTree]
    mirror_action: Callable[[PyTree], PyTree]

    def __post_init__(self) -> None:
        for name, function in vars(self).items():
            if not callable(function):
                raise ValueError(f"Symmetry's {name} must be a function, not {function!r}.")

    def after_advantages(self, update: Update) -> dict[str, Any]:
        policy = update.policy
        if policy.network.recurrent:
            raise ValueError(
                "a recurrent network's memory has no mirror image. Use obs_history instead."
            )
        if isinstance(policy.actions, MixedActions):
            raise ValueError("it mirrors Discrete, Box or a Tuple of Discrete actions, and no mix.")
        mirrored = {
            "obs": self._mirrored_obs(policy.observations, update.obs),
            "next_obs": self._mirrored_obs(policy.observations, update.next_obs),
            "action": _at_each_step(self._mirrored_sample, space_of(policy.actions), update.action),
        }
        return {"more_samples": mirrored}

    def _mirrored_obs(self, layout: Observations, obs: PyTree) -> PyTree:
        flat = layout.flatten(obs)
        frames = [history.frame_at(layout, flat, index) for index in range(layout.history)]
        of_frame = history.frame_layout(layout)
        mirrored = [_at_each_step(self._mirrored_frame, of_frame, frame) for frame in frames]
        return layout.unflatten(history.joined(layout, mirrored))

    def _mirrored_frame(self, layout: Observations, frame: Flat) -> Flat:
        obs = layout.unflatten(frame)
        # The copy is for a function that edits its argument's dicts in place.
        mirrored = self.mirror_obs(jax.tree.map(lambda x: x, obs))
        return layout.flatten(like("mirror_obs(obs)", mirrored, obs))

    def _mirrored_sample(self, space: Any, sample: Array) -> Array:
        """Mirror an action as it was sampled, so before any clip or tanh."""
        if isinstance(space, BoxActions):
            centre, half_range = space.units
            action = centre + half_range * sample.reshape(space.shape)
            space = space.replace(squashed=False)
        else:
            action = space.to_env(sample)
        mirrored = like("mirror_action(action)", self.mirror_action(action), action)
        if isinstance(space, MultiDiscreteActions):
            return jnp.stack([x.from_env(y) for x, y in zip(space.parts, mirrored, strict=True)])
        return jnp.asarray(space.from_env(mirrored))


def _at_each_step(function: Callable[[Any, Any], Any], shared: Any, steps: PyTree) -> Any:
    """Map `function(shared, step)` over the time steps and the environments."""
    return jax.vmap(jax.vmap(lambda step: function(shared, step)))(steps)
