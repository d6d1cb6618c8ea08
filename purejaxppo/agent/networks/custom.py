"""A user's Flax module as a `Network`. `docs/networks.md` gives the contract."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.networks.layers import never_batched_on_cpu
from purejaxppo.agent.networks.modules import ContractError, Module
from purejaxppo.agent.observations import Observations
from purejaxppo.core.carries import repeated, reset_where
from purejaxppo.core.types import ActorOutput, Flat, Outputs, Params, PyTree
from purejaxppo.util.errors import summarize

_PARTS = ("actor", "critic")
_CHECK_BATCH = 7  # an unusual size, so that the batch axis is recognisable in errors


@dataclass(frozen=True)
class CustomNetwork:
    """The `Network` around a custom module, whose results it checks against the contract.

    With privileged observations the module is called twice, each time with its own carry. The call
    for the actor sees zeros in their place, so they can't leak into an action.
    """

    module: Module
    observations: Observations = field(repr=False)
    action_size: int
    continuous: bool
    has_critic: bool = True  # if not, the module's value is never trained
    bfloat16: bool = field(default=False, repr=False)

    @property
    def recurrent(self) -> bool:
        return self.module.recurrent

    def with_critic(self, has_critic: bool) -> "CustomNetwork":
        return replace(self, has_critic=has_critic)

    def in_bfloat16(self) -> "CustomNetwork":
        return replace(self, bfloat16=True)

    def init(self, key: Array, inputs: Flat) -> Params:
        carry = repeated(self._module_carry(), len(inputs[0]))
        # The module's initialisers may call samplers that accept only JAX's standard keys.
        standard_key = jax.random.wrap_key_data(jax.random.key_data(key), impl="threefry2x32")
        arguments = self._arguments(inputs, carry)
        weights = never_batched_on_cpu(self.module.init, standard_key, *arguments)
        params: Params = {"actor": {}, "critic": {}, "shared": {}}
        for name, value in weights.items():
            part = next((part for part in _PARTS if name.startswith(part)), "shared")
            params[part][name] = value
        actor = jax.eval_shape(self._call, weights, inputs, carry).actor
        if self.continuous and actor.log_std is None:
            params["actor"]["log_std"] = jnp.zeros(self.action_size, jnp.float32)
        return params

    def apply(
        self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None = None
    ) -> Outputs:
        actor_weights = {name: x for name, x in params["actor"].items() if name != "log_std"}
        step = partial(self._step, {**params["shared"], **actor_weights, **params["critic"]})
        if ended is None:
            outputs = step(inputs, carry)
        else:
            outputs = _unroll(step, inputs, carry, ended, self.initial_carry())
        log_std = params["actor"].get("log_std", outputs.actor.log_std)
        return outputs._replace(actor=ActorOutput(outputs.actor.location, log_std))

    def features(self, params: Params, inputs: Flat, carry: PyTree, ended: Array | None) -> PyTree:
        """Return the dict that the module gives after its other outputs."""
        if (extra := self.apply(params, inputs, carry, ended).extra) is None:
            raise ValueError(
                f"The network {self.module} gives no features. After {self._signature}, let it "
                "return a dict of arrays too."
            )
        return extra

    def freeze(self, params: Params) -> Callable[[Flat, PyTree], Outputs]:
        return partial(self.apply, params)

    def initial_carry(self) -> PyTree:
        if self.recurrent and self.observations.has_privileged:
            return {part: self._module_carry() for part in _PARTS}
        return self._module_carry()

    def check(self) -> None:
        """Trace the module, and if it breaks the contract, raise a `ValueError` that says how."""
        inputs = self.observations.batch_shapes(_CHECK_BATCH)

        def first_step(inputs: Flat) -> Outputs:
            params = self.init(jax.random.key(0), tuple(rows[:1] for rows in inputs))
            return self.apply(params, inputs, repeated(self.initial_carry(), _CHECK_BATCH))

        try:
            jax.eval_shape(first_step, inputs)
        except ContractError as error:
            raise ValueError(f"The network {self.module} can't be used: {error}.") from error
        except Exception as error:
            obs = jax.eval_shape(self._arguments, inputs, ())[0]
            raise ValueError(
                f"The network {self.module} must map {self._signature}, where a batch of "
                f"{_CHECK_BATCH} is obs={_describe(obs)}. It raised {summarize(error)}"
            ) from error

    def _step(self, weights: PyTree, inputs: Flat, carry: PyTree) -> Outputs:
        if not self.observations.has_privileged:
            return self._call(weights, inputs, carry)
        public = tuple(
            jnp.zeros_like(rows) if field.is_privileged else rows
            for field, rows in zip(self.observations.fields, inputs, strict=True)
        )
        actor = self._call(weights, public, carry["actor"] if self.recurrent else ())
        critic = self._call(weights, inputs, carry["critic"] if self.recurrent else ())
        carry = {"actor": actor.carry, "critic": critic.carry} if self.recurrent else ()
        return Outputs(actor.actor, critic.value, carry, actor.extra)

    def _call(self, weights: PyTree, inputs: Flat, carry: PyTree) -> Outputs:
        """Call the module once, and check what it returns."""
        with jax.default_matmul_precision("BF16_BF16_F32") if self.bfloat16 else nullcontext():
            result = self.module.apply(weights, *self._arguments(inputs, carry))
        batch, extra = len(inputs[0]), None
        if isinstance(result, tuple | list) and len(result) == 3 + self.recurrent:
            if isinstance(result[-1], dict):
                *result, extra = result
            if any(jnp.shape(x)[:1] != (batch,) for x in jax.tree.leaves(extra)):
                raise ContractError(
                    f"its extra outputs must have the batch of {batch} on their first axis, but "
                    f"they are {_describe(extra)}"
                )
        if not isinstance(result, tuple | list) or len(result) != 2 + self.recurrent:
            raise ContractError(
                f"it must map {self._signature}, but returned {_describe(result)}. A module "
                "counts as recurrent if it has an initial_carry method"
            )
        if self.recurrent and _describe(result[2]) != _describe(carry):
            raise ContractError(
                f"it must return a carry like the one it took, {_describe(carry)}, but returned "
                f"{_describe(result[2])}. initial_carry() is for one episode, with no batch axis"
            )
        value = _as_rows("the value", result[1], batch, 1)[:, 0]
        carry = result[2] if self.recurrent else ()
        return Outputs(self._actor(result[0], batch), value, carry, extra)

    def _actor(self, result: Any, batch: int) -> ActorOutput:
        """Read the module's first result: logits, a mean, or `(mean, log_std)`."""
        size = self.action_size
        if not self.continuous:
            if isinstance(result, tuple | list) and all(_is_array(part) for part in result):
                result = jnp.concatenate(result, axis=-1)
            return ActorOutput(_as_rows("the logits", result, batch, size), None)
        if not isinstance(result, tuple | list) or len(result) != 2:
            return ActorOutput(_as_rows("the mean", result, batch, size), None)
        mean, log_std = result
        if _is_array(log_std) and _is_array(mean) and log_std.ndim < mean.ndim:
            log_std = jnp.broadcast_to(log_std, mean.shape)
        return ActorOutput(
            _as_rows("the mean", mean, batch, size), _as_rows("log_std", log_std, batch, size)
        )

    def _arguments(self, inputs: Flat, carry: PyTree) -> tuple[PyTree, ...]:
        obs = self.observations.unflatten(inputs, with_added_mask=False)
        return (obs, carry) if self.recurrent else (obs,)

    def _module_carry(self) -> PyTree:
        if not self.recurrent:
            return ()
        try:
            carry = self.module.initial_carry()
            # Weak types would make a jitted function compile again when it gets its own output.
            return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), carry)
        except Exception as error:
            raise ContractError(
                "initial_carry() must return arrays, such as jnp.zeros(64), and has no weights, "
                f"keys or new layers to use. It raised {summarize(error).rstrip('.')}"
            ) from error

    @property
    def _signature(self) -> str:
        actor = "mean" if self.continuous else "logits"
        if self.recurrent:
            return f"(obs, carry) to ({actor}, value, carry)"
        return f"obs to ({actor}, value)"


def _unroll(
    step: Callable[[Flat, PyTree], Outputs],
    inputs: Flat,
    carry: PyTree,
    ended: Array,
    initial_carry: PyTree,
) -> Outputs:
    """Scan a module's `step` over time-major rows, resetting the carry where `ended`."""

    def scanned(carry: PyTree, now: tuple[Flat, Array]) -> tuple[PyTree, PyTree]:
        obs, has_ended = now
        outputs = step(obs, carry)
        return reset_where(has_ended, outputs.carry, initial_carry), outputs._replace(carry=())

    steps = tuple(rows.reshape(*ended.shape, -1) for rows in inputs)
    carry, outputs = jax.lax.scan(scanned, carry, (steps, ended))
    merged: Outputs = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), outputs)
    return merged._replace(carry=carry)


def _as_rows(what: str, result: Any, batch: int, size: int) -> Array:
    """Return `result` as float32 `[batch, size]`, or raise an error that calls it `what`."""
    if not _is_array(result) or result.shape[:1] != (batch,) or result.size != batch * size:
        expected = "[batch]" if what == "the value" else f"[batch, {size}]"
        hint = "" if _is_array(result) else ". The trainer builds the distribution itself"
        raise ContractError(
            f"{what} must be an array of shape {expected}, but for a batch of {batch} it is "
            f"{_describe(result)}{hint}"
        )
    rows: Array = result.reshape(batch, size).astype(jnp.float32)
    return rows


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def _describe(tree: Any) -> str:
    """Spell out a tree's types, such as `(float32[7, 2], a Categorical)`."""
    if _is_array(tree):
        return f"{tree.dtype}{list(tree.shape)}"
    if type(tree) is list:
        return f"[{', '.join(map(_describe, tree))}]"
    if type(tree) is tuple:
        return f"({', '.join(map(_describe, tree))})"
    if isinstance(tree, dict):
        return f"{{{', '.join(f'{key!r}: {_describe(tree[key])}' for key in sorted(tree))}}}"
    arrays = [leaf for leaf in jax.tree.leaves(tree) if leaf is not tree and _is_array(leaf)]
    return f"a {type(tree).__name__}" + (f" of {_describe(arrays)}" if arrays else "")
