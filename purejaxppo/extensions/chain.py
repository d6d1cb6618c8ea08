"""A run's extensions, built in and the user's own, called in order."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.networks.layers import never_batched_on_cpu
from purejaxppo.agent.policy import Policy
from purejaxppo.backends.xla import Loss
from purejaxppo.config.extensions import extension_part
from purejaxppo.config.parts import with_numbers
from purejaxppo.core.types import Metrics, Params, TrainState
from purejaxppo.extensions import changes, contract
from purejaxppo.extensions.builtin import Evaluation, InfoMetrics, Schedules
from purejaxppo.extensions.update import Minibatch, Setup, Snapshot, Update, with_next_obs
from purejaxppo.loop.batch import Batch, as_replayed, make_batch
from purejaxppo.util.errors import summarize
from purejaxppo.util.replicas import agreed


class Extensions:
    """Each goes by its part: what the names of its settings and its stored arrays start with."""

    def __init__(self, setup: Setup) -> None:
        config, env = setup.config, setup.env
        self._setup, self._own = setup, {extension_part(x): x for x in config.extensions}
        built_in = {
            "schedules": Schedules(config),
            "reward": config.reward and config.reward.make_stage(config, env),
            "info": config.log_info and InfoMetrics(config, env),
            "evaluation": config.eval_every and Evaluation(config),
        }
        self._all = {part: x for part, x in built_in.items() if x} | self._own
        self.with_losses = [part.partition(".")[2] for part in self._having("loss")]
        self._has_copies = False  # which only tracing an update shows

    def init(self, state: TrainState, key: Array, keeps_policy: bool) -> TrainState:
        for part in self._having("init"):
            first = partial(self._first_values, part, keeps_policy)
            if part in self._own:  # whose layers may well start orthogonal
                values = never_batched_on_cpu(first, jax.lax.stop_gradient(state), key)
            else:
                values = first(state, key)
            state = changes.with_values(state, part, values)
        return state

    def call(self, hook: str, now: Snapshot) -> Snapshot:
        if hook == "after_rollout" and now.rollout and (self._own or "reward" in self._all):
            now = now._replace(rollout=with_next_obs(now.rollout))
        for part in self._having(hook):
            update = Update(self._setup, now, part, hook)
            with self._blaming(update):
                given = self._result(update)
                values, metrics = changes.next_values(update, given), given.get("metrics", {})
                now = changes.with_samples(update, given)
                if part in self._own:
                    known = now.metrics | now.state.hparams
                    metrics = agreed(contract.checked_metrics(metrics, known))
                    values |= agreed({x: y for x, y in values.items() if x != "per_env"})
                elif taken := metrics.keys() & now.metrics.keys():
                    raise ValueError(f"An extension's metric {min(taken)!r} needs another name.")
            state = changes.with_values(now.state, part, values)
            now = now._replace(state=state, metrics=now.metrics | metrics)
        return now

    def make_batch(self, now: Snapshot, policy: Policy) -> tuple[Snapshot, Batch]:
        """Only the batch keeps the changes to samples, so statistics are of the real rollout."""
        after, data = self.call("after_advantages", now), None
        rollout, targets, own = changes.all_samples(policy, after)
        self._has_copies = bool(after.more_samples)
        if self.with_losses or self._has_copies:
            steps, envs = jnp.indices(rollout.reward.shape)
            versions, width = 1 + len(after.more_samples), rollout.reward.shape[1]
            data = {"next_obs": rollout.next_obs, "place": steps * width + envs, "own": own}
            data["original"] = jnp.where(envs < width // versions, jnp.float32(versions), 0)
        now = now._replace(state=after.state, metrics=after.metrics)
        return now, make_batch(policy, rollout, targets, data)

    def add_losses(self, loss: Loss, state: TrainState, policy: Policy, key: Array) -> Loss:
        """Return `loss` with theirs on top. Copies of samples are left out of its KL."""

        def total(params: Params, minibatch: Batch) -> tuple[Array, Metrics]:
            losses, metrics = loss(params, minibatch)
            old = as_replayed(policy, minibatch)
            # A copy's ratio doesn't start at 1. These weights make a mean that of the originals.
            weight = old.data["original"]
            for name in metrics.keys() & {"approx_kl", "clip_fraction"}:
                metrics[name] = jnp.where(weight > 0, weight * metrics[name], 0)
            # Its samples tell one gradient step from another.
            places = old.data["place"].ravel().astype(jnp.uint32)
            weights = jax.random.bits(key, places.shape, jnp.uint32)
            step_key = jax.random.fold_in(key, (places * weights).sum(dtype=jnp.uint32))
            trained = state.params | {x: params[x] for x in params if x == "extensions"}
            now = Snapshot(state.replace(params=trained), step_key, {}, {})
            fast, plain = (x.replace(params=params) for x in (policy, self._setup.policy(state)))
            for part in self._having("loss"):
                update = Update(self._setup, now, part, "loss")
                with self._blaming(update):
                    given = self._result(update, Minibatch(fast, plain, old, update))
                    added = contract.one_or_each("the loss", given.get("loss", 0.0), losses.shape)
                    own = contract.checked_metrics(given.get("metrics", {}), metrics, losses.shape)
                own[name := f"{part.partition('.')[2]}/loss"] = added
                metrics |= {x: y if old.weight is None else y * old.weight for x, y in own.items()}
                losses += metrics[name]
            return losses, metrics

        return total if self.with_losses or self._has_copies else loss

    def _first_values(
        self, part: str, keeps_policy: bool, state: TrainState, key: Array
    ) -> dict[str, Any]:
        update = Update(self._setup, Snapshot(state, key, {}, {}), part, "init")
        with self._blaming(update):
            given = self._result(update) | ({"policy": None} if keeps_policy else {})
            if given.get("params") is not None and part not in self._having("loss"):
                raise ValueError("only a method loss would train its params. Call them its state.")
            return changes.first_values(update, given)

    def _having(self, hook: str) -> list[str]:
        return [part for part, x in self._all.items() if callable(getattr(x, hook, None))]

    def _result(self, update: Update, *arguments: Any) -> dict[str, Any]:
        hparams = update._now.scheduled or update._now.state.hparams
        extension = with_numbers(update._part, self._all[update._part], hparams)
        result = getattr(extension, update._hook)(update, *arguments)
        return contract.changes_of(update._hook, result)

    @contextmanager
    def _blaming(self, update: Update) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if update._part not in self._own:
                raise
            arguments = "update, minibatch" if update._hook == "loss" else "update"
            method = f"{type(self._own[update._part]).__name__}.{update._hook}({arguments})"
            problem = error if type(error) is ValueError else summarize(error)
            raise ValueError(f"In {method}: {problem}") from error
