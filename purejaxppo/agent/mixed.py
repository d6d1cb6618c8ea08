"""Actions that are a `Dict` or a `Tuple` of other spaces, each with a distribution of its own.

`MixedActions` has the members that `distributions.py` lists. To the rest of the trainer it looks
like a `Box`: the actor's output is one vector, and so is a sampled action.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from purejaxppo.agent.distributions import (
    ActionArray,
    BoxActions,
    DiscreteActions,
    MultiDiscreteActions,
)
from purejaxppo.agent.observations import MASK, Field, Observations
from purejaxppo.core.types import ActorOutput, Flat, PyTree

Part = DiscreteActions | MultiDiscreteActions | BoxActions


class MixedActions(struct.PyTreeNode):
    """The product of the parts' distributions.

    The actor's output holds each part's logits or means in turn. Its `log_std` is as long, and the
    entries beside logits are never read. A sampled action holds each part's indices or numbers, as
    float32.

    Attributes:
        parts: The spaces, in the order of `jax.tree.leaves`, which sorts a dict's keys.
        structure: The `PyTreeDef` that nests them.
        arrays: For each part, the array that holds its choices, if it is Gymnasium's
            `MultiDiscrete` or `MultiBinary`, or else None.
    """

    parts: tuple[Part, ...]
    structure: Any = struct.field(pytree_node=False)
    arrays: tuple[ActionArray | None, ...] = struct.field(pytree_node=False)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def squashed(self) -> bool:
        return any(box.squashed for box in boxes_in(self))

    def noise(self, key: Array, batch_shape: tuple[int, ...]) -> Array:
        pairs = zip(self.parts, jax.random.split(key, len(self.parts)), strict=True)
        return jnp.concatenate([part.noise(key, batch_shape) for part, key in pairs], axis=-1)

    def sample(self, actor: ActorOutput, noise: Array | float) -> Array:
        noises: Any = [noise] * len(self.parts) if isinstance(noise, float) else self._cut(noise)
        samples = []
        for part, own, own_noise in zip(self.parts, self._outputs(actor), noises, strict=True):
            sample = part.sample(own, own_noise).astype(jnp.float32)
            samples.append(sample[..., None] if isinstance(part, DiscreteActions) else sample)
        return jnp.concatenate(samples, axis=-1)

    def log_prob(self, actor: ActorOutput, action: Array) -> Array:
        each = zip(self.parts, self._outputs(actor), self._samples(action), strict=True)
        return jnp.stack([part.log_prob(own, sample) for part, own, sample in each]).sum(0)

    def entropy(self, actor: ActorOutput) -> Array:
        each = zip(self.parts, self._outputs(actor), strict=True)
        return jnp.stack([part.entropy(own) for part, own in each]).sum(0)

    def kl(self, first: ActorOutput, second: ActorOutput) -> Array:
        each = zip(self.parts, self._outputs(first), self._outputs(second), strict=True)
        return jnp.stack([part.kl(own, other) for part, own, other in each]).sum(0)

    def to_env(self, action: Array) -> PyTree:
        each = zip(self.parts, self._samples(action), strict=True)
        return self.nested([part.to_env(sample) for part, sample in each])

    def log_prob_in_env(self, actor: ActorOutput, action: PyTree) -> Array:
        raise ValueError(NO_DEMONSTRATIONS)

    def nested(self, actions: Sequence[PyTree]) -> PyTree:
        """Arrange an action of each part as the environment takes them."""
        pairs = zip(self.arrays, actions, strict=True)
        packed = [array.pack(action, None) if array else action for array, action in pairs]
        return jax.tree.unflatten(self.structure, packed)

    def masks_by_part(self, masks: Sequence[Field]) -> list[list[Field]]:
        """Return each part's masks, of which it may have none.

        Masks are nested as the action is. If that has no dict, they may also be one tuple, with a
        mask for each discrete part.

        Raises:
            ValueError: If a mask fits no part.
        """
        numbered = jax.tree.unflatten(self.structure, range(len(self.parts)))
        paths = [tuple(map(_key_of, path)) for path, _ in jax.tree.leaves_with_path(numbered)]
        discrete = [i for i, part in enumerate(self.parts) if not isinstance(part, BoxActions)]
        of_masks = [mask.path[mask.path.index(MASK) + 1 :] for mask in masks]
        # A dict's own order needn't be the sorted one that its parts have here.
        has_order = len(discrete) == 1 or not any(isinstance(x, str) for p in paths for x in p)
        in_order = [(i,) for i in range(len(discrete))], [()] * len(discrete)
        if has_order and of_masks in in_order:
            of_masks = [paths[index] for index in discrete]

        found: list[list[Field]] = [[] for _ in self.parts]
        for mask, path in zip(masks, of_masks, strict=True):
            owners = [i for i in discrete if path[: len(paths[i])] == paths[i]]
            if not owners:
                names = ", ".join(_name(paths[index]) for index in discrete) or "none"
                raise ValueError(
                    f"{mask.name} is the mask of no part of the action. Nest the masks as the "
                    f"action's discrete parts are nested. Those are: {names}."
                )
            found[owners[0]].append(mask)
        for part, path, own in zip(self.parts, paths, found, strict=True):
            if own and (size := sum(mask.size for mask in own)) != part.size:
                raise ValueError(
                    f"{own[0].name} has {size} entries, but {_name(path)} has {part.size} choices."
                )
        return found

    def _cut(self, array: Array) -> Sequence[Array]:
        return jax.lax.split(jnp.asarray(array), [x.size for x in self.parts], axis=array.ndim - 1)

    def _outputs(self, actor: ActorOutput) -> list[ActorOutput]:
        log_stds = [None] * len(self.parts) if actor.log_std is None else self._cut(actor.log_std)
        return [ActorOutput(*x) for x in zip(self._cut(actor.location), log_stds, strict=True)]

    def _samples(self, action: Array) -> Iterator[Array]:
        """Yield each part's sample, as its own `sample` returned it."""
        widths = [_sample_width(part) for part in self.parts]
        pieces = jax.lax.split(jnp.asarray(action), widths, axis=action.ndim - 1)
        for part, piece in zip(self.parts, pieces, strict=True):
            piece = piece[..., 0] if isinstance(part, DiscreteActions) else piece
            yield piece if isinstance(part, BoxActions) else piece.astype(jnp.int32)


Actions = Part | MixedActions  # the default distribution of any action space

NO_DEMONSTRATIONS = (
    "Demonstrations, preferences and learned rewards are for Discrete, Box or a Tuple of Discrete "
    "actions, and not for a Dict or a Tuple that mixes them."
)


def boxes_in(actions: object) -> list[BoxActions]:
    """List the Gaussian parts of a distribution. With any, the actor has a `log_std`."""
    parts = actions.parts if isinstance(actions, MixedActions) else [actions]
    return [part for part in parts if isinstance(part, BoxActions)]


def legal_outputs(actions: object, observations: Observations, obs: Flat) -> Array | None:
    """Return which of the actor's outputs the action mask allows, or None if there is no mask."""
    masks = {x: rows for x, rows in zip(observations.fields, obs, strict=True) if x.is_mask}
    if not masks or not isinstance(actions, MixedActions):
        return observations.mask(obs)
    pieces = []
    for part, own in zip(actions.parts, actions.masks_by_part(list(masks)), strict=True):
        everything = jnp.ones((*obs[0].shape[:-1], part.size), bool)
        pieces += [masks[field].astype(bool) for field in own] or [everything]
    return jnp.concatenate(pieces, axis=-1)


def _sample_width(part: Part) -> int:
    if isinstance(part, MultiDiscreteActions):
        return len(part.parts)
    return part.size if isinstance(part, BoxActions) else 1


def _key_of(entry: Any) -> Any:
    return entry.key if isinstance(entry, jax.tree_util.DictKey) else entry.idx


def _name(path: tuple[Any, ...]) -> str:
    return "action" + "".join(f"[{key!r}]" for key in path)
