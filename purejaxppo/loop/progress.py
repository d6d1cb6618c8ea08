"""`progress=True`: one bar for all the agents of a compiled run."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.core.types import Metrics, TrainState
from purejaxppo.util.platforms import on_accelerator
from purejaxppo.util.replicas import scan

_MOST_TICKS = 50
_FEWEST_UPDATES_PER_TICK = 4  # a tick costs as much as a few hundredths of a very small update

Update = Callable[[TrainState], tuple[TrainState, Metrics]]


def scan_with_progress(
    update: Update, state: TrainState, num_updates: int, batch_size: int
) -> tuple[TrainState, Metrics]:
    """Scan `update`, and report to a bar before every few updates and after the last."""
    bar, every = _Bar(num_updates, batch_size), _updates_per_tick(num_updates)

    def tick(done: Array | int, state: TrainState) -> None:
        mean_return = jax.lax.stop_gradient(state.episodes.mean_return)
        is_known = jnp.isfinite(mean_return)
        totals = jnp.stack([jnp.where(is_known, mean_return, 0), is_known], dtype=jnp.float32)
        jax.debug.callback(bar.show, done, _summed_over_agents(totals))

    def checking(state: TrainState, done: Array) -> tuple[TrainState, Metrics]:
        jax.lax.cond(done % every == 0, tick, lambda *_: None, done, state)
        return update(state)

    def stretch(length: int, state: TrainState, done: Array | int) -> tuple[TrainState, Metrics]:
        tick(done, state)
        state, metrics = scan(lambda state, _: update(state), state, length=length)
        return state, metrics

    if not on_accelerator():
        state, metrics = scan(checking, state, jnp.arange(num_updates))
    else:  # where the host would wait for that condition in every update
        whole, rest = divmod(num_updates, every)
        state, metrics = scan(partial(stretch, every), state, every * jnp.arange(whole))
        metrics = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), metrics)
        if rest:
            state, last = stretch(rest, state, num_updates - rest)
            metrics = jax.tree.map(lambda *x: jnp.concatenate(x), metrics, last)
    tick(num_updates, state)
    return state, metrics


def _updates_per_tick(num_updates: int) -> int:
    """Prefer a divisor, as on an accelerator any rest is a second loop to compile."""
    least = min(max(math.ceil(num_updates / _MOST_TICKS), _FEWEST_UPDATES_PER_TICK), num_updates)
    return next((x for x in range(least, 3 * least) if num_updates % x == 0), least)


@jax.custom_batching.custom_vmap
def _summed_over_agents(values: Array) -> Array:
    """Sum over the axes of every `vmap`. A callback with a batched argument runs once for each."""
    return values


@_summed_over_agents.def_vmap
def _summing_rule(size: int, is_batched: list[bool], values: Array) -> tuple[Array, bool]:
    return _summed_over_agents(values.sum(0) if is_batched[0] else values), False


class _Bar:
    """The host's side. The compiled run may be called many times, and each gets a new bar."""

    def __init__(self, num_updates: int, batch_size: int) -> None:
        self._total, self._batch_size = num_updates * batch_size, batch_size
        self._shown: Any = None

    def show(self, updates: Array, totals: Array) -> None:
        from tqdm import tqdm

        steps, (total_return, agents) = int(updates) * self._batch_size, totals.tolist()
        if not steps and (self._shown is None or self._shown.n):  # not just another device's start
            self._shown = tqdm(total=self._total, unit=" steps", unit_scale=True, file=sys.stderr)
        if (bar := self._shown) is None or steps <= bar.n:
            return
        if agents:
            bar.set_postfix_str(f"mean return {total_return / agents:.4g}", refresh=False)
        bar.update(steps - bar.n)
        if steps == self._total:
            bar.close()
