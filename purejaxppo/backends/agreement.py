"""The check that a kernel computes the same as the JAX code, which a user may have edited.

The JAX code is traced every time. The first time that a jaxpr is seen, it is run beside the C++
kernel on synthetic inputs, both ordinary and extreme. If they agree, an empty file named after the
jaxpr's digest records that in the kernel's cache, so later runs pay only for the trace.

The GPU kernel implements the same update as the C++ one, so this check serves for both.
"""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.families import BetaActions
from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.agent.observations import Field
from purejaxppo.agent.policy import Policy, forward
from purejaxppo.backends.arrays import Inputs, PPOLoss, Results, plain_update
from purejaxppo.backends.cpu.library import cached_path
from purejaxppo.backends.cpu.network import FusedNetwork, fused_network
from purejaxppo.backends.cpu.update import fused_adam, fused_update
from purejaxppo.backends.moments import flat_moments, optimizer_of, with_moments
from purejaxppo.core.carries import repeated
from purejaxppo.core.sgd import AdamPass, AdamStep, plain_adam
from purejaxppo.core.types import AdamState, Flat, Params, PyTree
from purejaxppo.util.digests import digest
from purejaxppo.util.platforms import tracing_for


class Corner(NamedTuple):
    """One corner case: the scales of the synthetic inputs. The defaults are an ordinary update."""

    params: float = 1
    obs: float = 1
    log_std: float = 0
    log_ratio: float = 0.6  # for a quarter of the samples; a quarter get minus this, and half 0
    advantage: float = 1
    value_error: float = 1
    adam_steps: float = 100
    learning_rate: float = 3e-3  # the total over all gradient steps
    # These differ from the config's defaults, so that an edit that hard-codes one is noticed.
    clip_eps: float = 0.23
    vf_coef: float = 0.7
    ent_coef: float = 0.3
    max_grad_norm: float = 0.45
    target_kl: float = np.inf


_ORDINARY = Corner()


def _synthetic_network(
    fields: tuple[Field, ...], params: Params, obs: PyTree, seed: Any, corner: Corner
) -> tuple[Params, PyTree]:
    """Draw parameters and observations with the shapes of `params` and `obs`."""
    random = np.random.default_rng(seed)

    def weights(x: Any) -> np.ndarray:
        return _draw(random, x, corner.params * (x.shape[0] ** -0.5 if x.ndim == 2 else 0.1))

    params = jax.tree.map(weights, params)
    if "log_std" in params["actor"]:
        params["actor"]["log_std"] = params["actor"]["log_std"] / corner.params + corner.log_std
    return params, tuple(
        _draw(random, x, corner.obs if field.is_quantity else None)
        for field, x in zip(fields, obs, strict=True)
    )


def synthetic_inputs(like: Inputs, seed: int = 0, corner: Corner = _ORDINARY) -> Inputs:
    """Draw an update's inputs with the shapes of `like`.

    Some samples are well outside PPO's clip range and the rest well inside it, so that rounding
    never decides whether one is clipped.
    """
    random = np.random.default_rng(seed)
    steps, size = like.minibatches.shape
    fields = like.policy.observations.fields
    params, obs = _synthetic_network(fields, like.params, like.batch.obs, random, corner)
    policy = jax.tree.map(lambda x: random.uniform(0.5, 1, x.shape).astype(x.dtype), like.policy)
    batch = jax.tree.map(lambda x: _draw(random, x, 1), like.batch)._replace(obs=obs)
    acted = jax.device_get(_act(policy.replace(params=params), batch))
    offsets = np.resize(np.float32([-1, 0, 0, 1]), acted.value.shape)
    batch = acted._replace(
        log_prob=acted.log_prob + corner.log_ratio * offsets,
        advantage=corner.advantage * (1 + batch.advantage),
        target=acted.value + corner.value_error * (1 + batch.target),
        value=acted.value + 0.6 * random.permuted(offsets),
    )
    # With a second moment that is already large, Adam's step is proportional to the gradient.
    zeros: Any = np.zeros(optax.tree.size(params), np.float32)
    square = zeros + (1e-4 if corner.adam_steps else 0)
    count: Any = np.float32(corner.adam_steps)
    opt_state = with_moments(like.opt_state, params, AdamState(count, zeros, square, layout=()))
    if optimizer_of(opt_state) == "muon":
        opt_state = optax.tree.set(opt_state, ns_coeffs=np.array([3.4, -4.7, 2.0]))
    numbers = corner._asdict() | {"learning_rate": corner.learning_rate / steps}
    hparams: Any = {name: np.float32(numbers.get(name, 0.9)) for name in like.hparams}
    # Each minibatch holds consecutive samples, and so an even share of the clipped ones.
    indices = np.arange(steps * size).reshape(steps, size) % batch.size
    minibatches: Any = random.permuted(indices, axis=1)
    inputs = Inputs(params, opt_state, minibatches, hparams, policy, batch)
    return jax.tree.map(lambda x, shape: np.asarray(x, shape.dtype), inputs, like)


def _draw(random: np.random.Generator, like: Any, scale: float | None) -> np.ndarray:
    """Draw normal numbers of this scale, or zeros and ones for integers and categories."""
    if scale is None or like.dtype.kind != "f":
        return (random.random(like.shape) < 0.7).astype(like.dtype)
    return (scale * random.standard_normal(like.shape, np.float32)).astype(like.dtype)


@jax.jit
def _act(policy: Policy, batch: PyTree) -> PyTree:
    """Fill in the policy's actions, log-probabilities and values, with `batch.actor` as noise."""

    def time_major(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.swapaxes(0, 1), tree) if policy.network.recurrent else tree

    obs, ended, noise = time_major((batch.obs, batch.ended, batch.actor.location))
    with jax.default_matmul_precision("highest"):
        outputs = forward(policy, obs, batch.first_carry, ended)
    if isinstance(policy.actions, BetaActions):  # so that some actions are at each edge
        action = jnp.clip(noise[..., ::2], -1, 1)
    else:
        action = policy.actions.sample(outputs.actor, noise)
    log_prob = policy.actions.log_prob(outputs.actor, action)
    action, log_prob, value = time_major((action, log_prob, outputs.value))
    return batch._replace(action=action, log_prob=log_prob, value=value)


_CORNERS_OF_LAYERS = (
    Corner(),
    *(Corner(params=x) for x in (1e-3, 30)),
    *(Corner(obs=x) for x in (1e4, np.nan)),
)
_CORNERS_OF_UPDATE = (
    *_CORNERS_OF_LAYERS,
    *(Corner(log_std=x, learning_rate=0) for x in (-6, 10)),
    Corner(log_std=-25, params=1e-15, learning_rate=0),  # a larger mean's rounding would swamp std
    *(Corner(log_ratio=24, advantage=x) for x in (-1, 1)),
    *(Corner(advantage=x) for x in (-1e6, 1e6, 0, np.nan)),
    *(Corner(value_error=x) for x in (-1e6, 1e6, np.nan)),
    *(Corner(adam_steps=0, max_grad_norm=x) for x in (1e-6, np.inf)),
    *(Corner(target_kl=x) for x in (0.09, 0.095)),  # the first step's `approx_kl` is between them
    *(Corner(clip_eps=x, vf_coef=x, ent_coef=x) for x in (1e-4, 30)),
    Corner(adam_steps=1e6, learning_rate=30),
)
_STEPS, _SIZE = 3, 8  # the number of gradient steps, and the minibatch size
# A corner passes if any of so many draws agrees. Rounding can flip a relu in one draw, whereas an
# edit shows in all of them.
_DRAWS = 3
_ROUNDING = 1e-6  # a relative error that float32 may make
_VERDICTS: dict[str, bool] = {}  # by digest, for this process
_log = logging.getLogger(__name__)


def layers_agree(fused: FusedNetwork, params: Params) -> bool:
    """Return whether the kernel's acting, forward pass, backward pass and Adam match JAX's."""
    fields = fused.observations.fields
    like = _shapes(params), fused.observations.batch_shapes(_STEPS * _SIZE)
    return _agree(
        partial(_exercise_layers, fused.plain, plain_adam),
        partial(_exercise_layers, fused, partial(fused_adam, fused.instruction_set)),
        like,
        [partial(_synthetic_network, fields, *like, corner=x) for x in _CORNERS_OF_LAYERS],
        repr(fused),
    )


def update_agrees(loss: PPOLoss, inputs: Inputs, platform: str) -> bool:
    """Return whether the kernel's PPO update matches the JAX variant that `platform` gets."""
    fused, like = fused_network(inputs.policy.network), _shapes(inputs)
    like = like._replace(
        minibatches=jax.ShapeDtypeStruct((_STEPS, _SIZE), jnp.int32),
        policy=like.policy.replace(network=fused),
        batch=jax.tree.map(lambda x: x.update(shape=(_STEPS * _SIZE, *x.shape[1:])), like.batch),
    )

    @tracing_for(platform)
    def plain(inputs: Inputs) -> list[Array]:
        inputs = inputs._replace(policy=inputs.policy.replace(network=fused.plain))
        return _changes(inputs, plain_update(loss.function, inputs))

    def kernel(inputs: Inputs) -> list[Array]:
        return _changes(inputs, fused_update(loss.function, loss.clip_value, inputs))

    cases = [partial(synthetic_inputs, like, corner=x) for x in _CORNERS_OF_UPDATE]
    return _agree(plain, kernel, like, cases, repr((fused, loss.clip_value)))


def _exercise_layers(
    network: ActorCritic, adam_pass: AdamPass, arguments: tuple[Params, Flat]
) -> list[Array]:
    """Act, differentiate the network and step Adam once each, and return all that they give."""
    params, inputs = arguments
    ended = (jnp.arange(_STEPS * _SIZE) % 3 == 0).reshape(_STEPS, _SIZE)
    first = repeated(network.initial_carry(), _STEPS * _SIZE)
    acted = network.freeze(params)(inputs, jax.tree.map(lambda x: x + 0.5, first))

    def replay(params: Params) -> Array:
        outputs = network.apply(params, inputs, repeated(network.initial_carry(), _SIZE), ended)
        return ravel_pytree(outputs)[0]

    outputs, pull_back = jax.vjp(replay, params)
    gradient = ravel_pytree(pull_back(jnp.cos(jnp.arange(len(outputs), dtype=outputs.dtype))))[0]
    sizes = jnp.asarray(np.logspace(-9, 9, 19), jnp.float32)
    step = AdamStep(
        taken=1, grad_scale=-0.7, mean_weight=0.3, square_weight=0.2, learning_rate=30, eps=1e-5
    )
    moved, mean, square = adam_pass((0 * sizes, sizes, sizes**2), sizes, step)
    return [ravel_pytree(acted)[0], outputs, gradient, moved, mean / sizes, square / sizes**2]


def _changes(before: Inputs, after: Results) -> list[Array]:
    """Return what an update changed and measured, as arrays to compare one by one."""
    taken_and_skipped = after.rows[:, -2:]
    metrics = jnp.where(taken_and_skipped[:, :1] > 0, after.rows[:, :-2], 0)
    moments = flat_moments(after.opt_state, after.params)
    # A metric near 0 is a difference of numbers near 1, so the appended 1 sets its tolerance.
    return [
        ravel_pytree(after.params)[0] - ravel_pytree(before.params)[0],
        moments.mean,
        moments.mean_square,
        moments.steps - flat_moments(before.opt_state, before.params).steps,
        taken_and_skipped,
        *(jnp.append(metric, 1) for metric in metrics.T),
    ]


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), tree)


def _agree(plain: Any, kernel: Any, like: PyTree, cases: list[Any], settings: str) -> bool:
    """Return whether two functions agree, from the cache if this jaxpr has been seen before.

    Args:
        plain: The JAX code, as a function of one pytree.
        kernel: The same function through the kernel.
        like: The shapes of that pytree.
        cases: Functions that each draw such a pytree from a seed.
        settings: Whatever configures the kernel, which is part of the cache's key.
    """

    def compare() -> bool:
        traced = jax.jit(plain).trace(like)
        if traced.jaxpr.effects:  # such as a print, which the kernel would leave out
            return False
        key = digest(traced.jaxpr, settings, repr(_CORNERS_OF_UPDATE))
        file = cached_path().with_suffix(".agreed") / key
        if os.path.exists(file):
            return True
        if key not in _VERDICTS:
            quickly = {"xla_backend_optimization_level": 0}
            run_plain = traced.lower().compile(quickly)
            run_kernel = jax.jit(kernel).lower(like).compile(quickly)
            _VERDICTS[key] = all(
                any(_are_close(run_plain, run_kernel, case(seed)) for seed in range(_DRAWS))
                for case in cases
            )
        if _VERDICTS[key]:
            with suppress(OSError):  # the cache may be read-only
                file.parent.mkdir(exist_ok=True)
                file.touch()
        return _VERDICTS[key]

    def on_the_cpu(x64: bool) -> bool:
        with (
            jax.default_device(jax.local_devices(backend="cpu")[0]),
            jax.enable_x64(x64),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
        ):
            return compare()

    # JAX's contexts are thread-local, so a new thread is outside the caller's trace, mesh,
    # platform variant and replica axis.
    with ThreadPoolExecutor(1) as pool:
        verdict = pool.submit(on_the_cpu, jax.config.jax_enable_x64)
        if error := verdict.exception():
            _log.debug("The JAX code failed on the kernel's test inputs.", exc_info=error)
        return not error and verdict.result()


def _are_close(plain: Callable[..., Any], kernel: Callable[..., Any], arguments: PyTree) -> bool:
    """Compare, allowing ten times the change that rounding errors in the inputs cause in JAX."""
    random = np.random.default_rng(0)

    def perturbed(x: np.ndarray) -> np.ndarray:
        noise = _ROUNDING * random.standard_normal(x.shape, np.float32)
        return x * (1 + noise) if x.dtype.kind == "f" else x

    results = plain(arguments), kernel(arguments), plain(jax.tree.map(perturbed, arguments))
    for arrays in zip(*results, strict=True):
        expected, found, moved = (np.where(np.isfinite(x), np.float64(x), 1e39) for x in arrays)
        allowed = _ROUNDING * np.linalg.norm(expected) + np.linalg.norm(moved - expected)
        if np.linalg.norm(found - expected) > 10 * allowed:
            return False
    return True
