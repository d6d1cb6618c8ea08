"""Adapters that give Linen and NNX modules one interface: pure functions of a dict of weights.

Both adapters refuse a module with dropout, batch statistics or other state that isn't a parameter.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.core.types import PyTree
from purejaxppo.util.errors import summarize

_WRONG_RATIO = (
    "the loss would not see the probabilities that the actions were drawn from, and PPO's ratio "
    "would not start at 1"
)
_DROPOUT = (
    f"it has dropout, or draws other random numbers when called, so {_WRONG_RATIO}. Remove it"
)
_BATCH_STATISTICS = (
    f"it has batch statistics, which differ between acting and learning, so {_WRONG_RATIO}. "
    "Use LayerNorm, or normalize_obs=True"
)


class ContractError(ValueError):
    """A module breaks the contract. The message is a clause, which `CustomNetwork` completes."""


@dataclass(frozen=True)
class LinenModule:
    """A Linen module, as `init` and `apply` on its `"params"` collection."""

    module: Any = field(hash=False)  # a list among its attributes would make it unhashable

    def __str__(self) -> str:
        return type(self.module).__name__

    @property
    def recurrent(self) -> bool:
        return hasattr(self.module, "initial_carry")

    def initial_carry(self) -> PyTree:
        try:
            return self.module.initial_carry()
        except AttributeError:  # the method reads an attribute that `setup` defines
            return self.module.apply({}, method="initial_carry")

    def init(self, key: Array, *arguments: PyTree) -> dict[str, PyTree]:
        variables = nn.meta.unbox(self.module.init(key, *arguments, mutable=True))
        if "batch_stats" in variables:
            raise ContractError(_BATCH_STATISTICS)
        if others := set(variables) - {"params"}:
            raise ContractError(_has_state(", ".join(sorted(others))))
        return dict(variables.get("params", {}))

    def apply(self, weights: PyTree, *arguments: PyTree) -> Any:
        try:
            return self.module.apply({"params": weights}, *arguments)
        except flax.errors.InvalidRngError as error:
            raise ContractError(_DROPOUT) from error


@dataclass(frozen=True, eq=False)
class NNXModule:
    """An NNX module, which `build(rngs=...)` makes anew, so that each seed gets its own weights."""

    build: Callable[..., Any]

    def __eq__(self, other: object) -> bool:
        from flax import nnx

        return isinstance(other, NNXModule) and (
            self.build is other.build or nnx.graphdef(self.abstract) == nnx.graphdef(other.abstract)
        )

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return type(self.abstract).__name__

    @property
    def recurrent(self) -> bool:
        return hasattr(self.abstract, "initial_carry")

    def initial_carry(self) -> PyTree:
        return self.abstract.initial_carry()

    def init(self, key: Array, *_: PyTree) -> dict[str, PyTree]:
        from flax import nnx

        module = self.build(rngs=nnx.Rngs(key))
        for path, node in nnx.iter_graph(module):
            if isinstance(node, nnx.BatchStat):
                raise ContractError(_BATCH_STATISTICS)
            if isinstance(node, nnx.Dropout) and node.rate and not node.deterministic:
                raise ContractError(_DROPOUT)
            is_state = isinstance(node, nnx.Variable | jax.Array | np.ndarray)
            if is_state and not isinstance(node, nnx.Param | nnx.RngState):
                raise ContractError(_has_state(".".join(map(str, path))))
        weights: dict[Any, PyTree] = nnx.to_pure_dict(nnx.state(module, nnx.Param))
        return weights

    def apply(self, weights: PyTree, *arguments: PyTree) -> Any:
        from flax import nnx

        graph, *states = nnx.split(self.abstract, nnx.Param, ...)
        params, rngs = states
        params = jax.tree.map(lambda x: x, params)  # new variables, that belong to this trace
        nnx.replace_by_pure_dict(params, weights)
        # Some layers keep their `rngs` and never use them, so only a draw is an error.
        rngs = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), rngs)
        module = nnx.merge(graph, params, rngs)
        before = jax.tree.leaves(rngs)
        result = module(*arguments)
        if sown := nnx.to_flat_state(nnx.state(module, nnx.Not(nnx.Any(nnx.Param, nnx.RngState)))):
            raise ContractError(_has_state(".".join(map(str, sown.paths[0]))))
        after = jax.tree.leaves(nnx.state(module, nnx.RngState))
        if any(old is not new for old, new in zip(before, after, strict=True)):
            raise ContractError(_DROPOUT)
        return result

    @cached_property
    def abstract(self) -> Any:
        """The module with shapes in place of its arrays."""
        from flax import nnx

        return nnx.eval_shape(lambda: self.build(rngs=nnx.Rngs(0)))


Module = LinenModule | NNXModule


def as_module(network: Any) -> Module:
    """Wrap a custom `Config.network` in its adapter, or raise `ValueError` if it is not one."""
    if isinstance(getattr(network, "module", None), Module):  # already adapted, as a reward's is
        return network
    if isinstance(network, nn.Module):
        return LinenModule(network)
    if isinstance(network, type) and issubclass(network, nn.Module):
        name = network.__name__
        raise ValueError(f"network is the Linen class {name}; pass {name}(...) instead.")

    from flax import nnx

    if isinstance(network, nnx.Module):
        raise ValueError(
            "network is a built NNX module, so every seed would start from the same weights. Pass "
            f"a function that builds it: lambda rngs: {type(network).__name__}(..., rngs=rngs)."
        )
    module = NNXModule(network)
    try:
        if not isinstance(module.abstract, nnx.Module):
            raise TypeError(f"it returned a {module}")
    except Exception as error:
        raise ValueError(
            "network must be a Flax Linen module, or a function that takes rngs=nnx.Rngs(...) and "
            f"returns an NNX module. Calling {network!r} that way gave {summarize(error)}"
        ) from error
    return module


def _has_state(name: str) -> str:
    return (
        f"it has state that is not a parameter ({name}), which would be lost. Keep memory "
        "in the carry, and compute constants inside the call. Instead of sow, return a dict after "
        "the other outputs, which an extension's loss gets as its features"
    )
