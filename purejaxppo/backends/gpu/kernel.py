"""The Triton kernel: all of an update's gradient steps, with one program for each agent.

A step's activations and gradient never leave the multiprocessor. No program writes an array that
another reads, so the only races are among the threads of one program. Any thread may load what
another has stored, and the comment on each barrier says which store and load it separates.
"""

# Triton has no lists, so the code appends to tuples, which mypy can't follow.
# mypy: disable-error-code="assignment, misc, var-annotated"

import triton
import triton.language as tl

from purejaxppo.backends.gpu.layers import (
    activate,
    before_activation,
    dense,
    gather,
    load_layer,
    places,
    product,
)
from purejaxppo.backends.gpu.loss import actor_loss, critic_loss
from purejaxppo.core.sgd import B1, B2

_MEAN_WEIGHT, _SQUARE_WEIGHT = tl.constexpr(1 - B1), tl.constexpr(1 - B2)
_COPIED = tl.constexpr(1024)


@triton.jit
def ppo_update(
    start: tl.tuple,
    samples: tl.tuple,
    minibatches: tl.tensor,
    hparams: tl.tensor,
    schedule: tl.tensor,
    params: tl.tensor,
    mean: tl.tensor,
    square: tl.tensor,
    rows: tl.tensor,
    plan: tl.constexpr,
    batch_size: tl.constexpr,
    steps: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """Update the agent whose index is this program's.

    Every array has the agents on its first axis. `KernelArrays` describes the inputs, which end
    with `schedule`. `params`, `mean`, `square` and `rows` are the outputs.
    """
    agent = tl.program_id(0).to(tl.int64)
    state = _moved((params, mean, square), agent * plan.parameters)
    samples = _samples_from(samples, agent * batch_size, plan)
    minibatches += agent * steps * size
    hparams += agent * 5
    schedule += agent * steps * 2
    rows += agent * steps * 8
    _copy(_moved(start, agent * plan.parameters), state, plan.parameters)

    going = tl.full((), True, tl.int1)
    for step in tl.range(steps, disable_licm=True):  # hoisted addresses would fill the registers
        # The copy, or the last step, must have stored every parameter before this step loads any.
        tl.debug_barrier()
        indices = minibatches + step * size
        first, by_log_std, means = _gradient(
            state[0], samples, indices, hparams, plan.first, plan, size
        )
        squares = _squares(first, plan.first) + tl.sum(by_log_std * by_log_std)
        policy_loss, value_loss, entropy, approx_kl, clip_fraction = means
        if plan.second is not None:
            second, _, means = _gradient(
                state[0], samples, indices, hparams, plan.second, plan, size
            )
            squares += _squares(second, plan.second)
            value_loss = means[1]

        # Clip, skip and stop early exactly as `descend` and `Optimizer.step` in core/sgd.py do.
        norm, rate, eps = tl.sqrt(squares), tl.load(schedule), tl.load(schedule + 1)
        excess = norm / tl.load(hparams + 3)
        scale = 1 / tl.where(excess < 1, 1.0, excess)
        finite = _is_finite(policy_loss + value_loss + entropy + approx_kl)
        finite &= _is_finite(norm) & _is_finite(scale) & _is_finite(rate)
        past_target = approx_kl > tl.load(hparams + 4)
        applied = going & finite & ~past_target

        _adam_on_tower(state, first, (applied, scale, rate, eps), plan.first)
        if plan.second is not None:
            _adam_on_tower(state, second, (applied, scale, rate, eps), plan.second)
        if plan.log_std is not None:
            columns = tl.arange(0, plan.actor.width)
            at, real = plan.log_std + columns, columns < plan.actor.outputs
            _adam(state, ((at, real, by_log_std),), (applied, scale, rate, eps))
        schedule += 2 * applied.to(tl.int32)

        row = policy_loss, value_loss, entropy, approx_kl, clip_fraction, norm
        row += (going & finite, going & ~finite)
        for column in tl.static_range(8):
            tl.store(rows + step * 8 + column, row[column].to(tl.float32))
        going &= ~(finite & past_target)


@triton.jit
def _gradient(
    params: tl.tensor,
    samples: tl.tuple,
    indices: tl.tensor,
    hparams: tl.tensor,
    tower: tl.constexpr,
    plan: tl.constexpr,
    size: tl.constexpr,
) -> tl.tuple:
    """Return a minibatch's gradients for `tower`'s layers and `log_std`, and its mean metrics."""
    depth: tl.constexpr = tower.depth
    weights, grads = (), ()
    for i in tl.static_range(len(tower.layers)):
        weights += (load_layer(params, tower.layers[i]),)
        grads += ((tl.zeros_like(weights[i][0]), tl.zeros_like(weights[i][1])),)
    columns = tl.arange(0, plan.actor.width)
    log_std = tl.zeros((plan.actor.width,), tl.float32)
    by_log_std = log_std
    if plan.log_std is not None:
        log_std = tl.load(params + plan.log_std + columns, columns < plan.actor.outputs, 0.0)
    zeros = tl.zeros((plan.tile,), tl.float32)
    policy_loss, value_loss, entropy, approx_kl, clip_fraction = zeros, zeros, zeros, zeros, zeros

    for first in tl.range(0, size, plan.tile, disable_licm=True):  # as in the loop of steps
        # A short last tile repeats its last sample, with a weight of 0 in the mean.
        place = first + tl.arange(0, plan.tile)
        index = tl.load(indices + tl.minimum(place, size - 1))
        share = tl.where(place < size, 1 / size, 0.0)

        xs = (gather(samples[0], index, plan.inputs, tower.layers[0].height),)
        for i in tl.static_range(depth):
            xs += (activate(dense(xs[i], weights[i], plan), plan),)
        features, slope, of_heads = xs[depth], tl.zeros_like(xs[depth]), ()

        if tower.has_actor:
            outputs = dense(features, weights[depth], plan)
            by_outputs, each, metrics = actor_loss(outputs, log_std, samples, index, hparams, plan)
            by_outputs *= share[:, None]
            if plan.log_std is not None:
                by_log_std += tl.sum(each * share[:, None], 0)
            policy_loss += share * metrics[0]
            entropy += share * metrics[1]
            approx_kl += share * metrics[2]
            clip_fraction += share * metrics[3]
            of_heads += (_accumulated(grads[depth], features, by_outputs, plan),)
            slope = product(by_outputs, tl.trans(weights[depth][0]), slope, plan)
        if tower.has_critic:
            values = dense(features, weights[-1], plan)
            by_values, errors = critic_loss(values, samples, index, hparams, plan)
            by_values *= share[:, None]
            value_loss += share * errors
            of_heads += (_accumulated(grads[-1], features, by_values, plan),)
            slope = product(by_values, tl.trans(weights[-1][0]), slope, plan)

        for i in tl.static_range(depth - 1, -1, -1):
            slope = before_activation(slope, xs[i + 1], plan)
            of_heads = (_accumulated(grads[i], xs[i], slope, plan),) + of_heads  # noqa: RUF005
            if i > 0:
                slope = product(slope, tl.trans(weights[i][0]), None, plan)
        grads = of_heads

    means = tl.sum(policy_loss), tl.sum(value_loss), tl.sum(entropy), tl.sum(approx_kl)
    return grads, by_log_std, means + (tl.sum(clip_fraction),)  # noqa: RUF005


@triton.jit
def _accumulated(grads: tl.tuple, x: tl.tensor, slope: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    return product(tl.trans(x), slope, grads[0], plan), grads[1] + tl.sum(slope, 0)


@triton.jit
def _squares(grads: tl.tuple, tower: tl.constexpr) -> tl.tensor:
    total = tl.zeros((), tl.float32)
    for i in tl.static_range(len(tower.layers)):
        kernel, bias = grads[i]
        total += tl.sum(tl.sum(kernel * kernel, 0) + bias * bias)
    return total


@triton.jit
def _adam_on_tower(state: tl.tuple, grads: tl.tuple, step: tl.tuple, tower: tl.constexpr) -> None:
    for i in tl.static_range(len(tower.layers)):
        kernel, in_kernel, bias, in_bias = places(tower.layers[i])
        _adam(state, ((kernel, in_kernel, grads[i][0]), (bias, in_bias, grads[i][1])), step)


@triton.jit
def _adam(state: tl.tuple, arrays: tl.tuple, step: tl.tuple) -> None:
    """Do `plain_adam` in place. Each entry of `arrays` is `(offsets, mask, gradient)`."""
    applied, scale, rate, eps = step
    before = ()
    for i in tl.static_range(len(arrays)):
        before += ([tl.load(vector + arrays[i][0], arrays[i][1]) for vector in state],)
    # Several threads may load one number, here or for the gradient. None may store until all have.
    tl.debug_barrier()
    for i in tl.static_range(len(arrays)):
        at, real, grad = arrays[i]
        param, mean, square = before[i]
        grad *= scale
        mean += (grad - mean) * _MEAN_WEIGHT
        square += (grad * grad - square) * _SQUARE_WEIGHT
        tl.store(state[0] + at, param - rate * mean / (tl.sqrt(square) + eps), real & applied)
        tl.store(state[1] + at, mean, real & applied)
        tl.store(state[2] + at, square, real & applied)


@triton.jit
def _copy(sources: tl.tuple, targets: tl.tuple, length: tl.constexpr) -> None:
    for first in range(0, length, _COPIED):
        at = first + tl.arange(0, _COPIED)
        for i in tl.static_range(3):
            tl.store(targets[i] + at, tl.load(sources[i] + at, at < length), at < length)


@triton.jit
def _moved(pointers: tl.tuple, offset: tl.tensor) -> tl.tuple:
    return [pointer + offset for pointer in pointers]


@triton.jit
def _samples_from(samples: tl.tuple, first: tl.tensor, plan: tl.constexpr) -> tl.tuple:
    features, actions, masks, log_probs, advantages, targets, values = samples
    features += first * plan.inputs
    actions += first * (1 if plan.log_std is None else plan.actor.outputs)
    masks += first * plan.actor.outputs
    log_probs, advantages, targets, values = _moved((log_probs, advantages, targets, values), first)
    return features, actions, masks, log_probs, advantages, targets, values


@triton.jit
def _is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")
