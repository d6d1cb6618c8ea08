"""Calling a run's extensions, built in and custom, at each point of an update."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.networks.layers import never_batched_on_cpu
from purejaxppo.agent.policy import Policy
from purejaxppo.config.extensions import extension_part
from purejaxppo.config.parts import with_numbers
from purejaxppo.core.sgd import Loss
from purejaxppo.core.types import Batch, Metrics, Params, PyTree, Rollout, Targets, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.envs.randomized import with_revised_draws
from purejaxppo.extensions import changes, contract
from purejaxppo.extensions.builtin import Evaluation, InfoMetrics, Schedules
from purejaxppo.extensions.minibatch import Minibatch
from purejaxppo.extensions.players import Snapshots, TeamReturns, TeamScales
from purejaxppo.extensions.update import Call, Update, UpdateSoFar, with_next_obs
from purejaxppo.loop.opponents import Against
from purejaxppo.loop.rollout import make_batch
from purejaxppo.loop.setup import Setup
from purejaxppo.util.errors import summarize
from purejaxppo.util.replicas import agreed

_ARGUMENTS = {"loss": "update, minibatch", "at_reset": "update, drawn"}


class Extensions:
    """A run's extensions, in order. One that is switched off is not among them.

    Each is known by its *part*, the prefix of its settings' names and of its stored arrays: for
    example "schedules" or "extensions.rnd".
    """

    def __init__(self, setup: Setup) -> None:
        config, env = setup.config, setup.env
        self._setup = setup
        self._by_part: dict[str, Any] = {}
        if config.schedules:
            self._by_part["schedules"] = Schedules(config)
        if config.teams:
            self._by_part["teams"] = TeamReturns(setup.players)
        if config.reward:
            self._by_part["reward"] = config.reward.make_stage(config, env)
        if config.log_info:
            self._by_part["info"] = InfoMetrics(config, env)
        if config.eval_every:
            self._by_part["evaluation"] = Evaluation(config)
        self._by_part |= {extension_part(x): x for x in config.extensions}
        if config.teams and config.normalize_reward:
            self._by_part["team_scales"] = TeamScales(setup.players)
        if setup.players.past_selves:
            self._by_part["opponents"] = Snapshots(setup.players.past_selves)
        self.has_custom = bool(config.extensions)
        self.reads_next_obs = bool(config.extensions or config.reward)
        self.with_losses = [part.partition(".")[2] for part in self._having("loss")]

    def init(self, state: TrainState, key: Array, keeps_policy: bool) -> TrainState:
        """Call each `init`. With `keeps_policy`, none may replace the caller's policy."""

        def first_values(part: str, state: TrainState, key: Array) -> dict[str, Any]:
            call = Call(self._setup, UpdateSoFar(state, key, {}, {}), part, "init")
            with self._naming_the_method(call):
                given = self._result(call)
                if keeps_policy:
                    given["policy"] = None
                if given.get("params") is not None and part not in self._having("loss"):
                    raise ValueError("only a method loss would train its params. Use its state.")
                return changes.first_values(call, given)

        for part in self._having("init"):
            if part.startswith("extensions."):
                # A user's init may call QR, which can deadlock under `vmap` on a CPU.
                frozen = jax.lax.stop_gradient(state)
                values = never_batched_on_cpu(partial(first_values, part), frozen, key)
            else:
                values = first_values(part, state, key)
            state = changes.with_values(state, part, values)
        return state

    def call(self, hook: str, now: UpdateSoFar) -> UpdateSoFar:
        """Call this method of each extension that has it, and apply what it returns."""
        for part in self._having(hook):
            call = Call(self._setup, now, part, hook)
            with self._naming_the_method(call):
                given = self._result(call)
                values, metrics = changes.next_values(call, given), given.get("metrics", {})
                now = changes.with_samples(call, given)
                now = now._replace(state=changes.with_optimizer(call, now.state, given))
                if call.is_custom:
                    known = now.metrics | now.state.hparams
                    metrics = agreed(contract.checked_metrics(metrics, known))
                    values |= agreed({x: y for x, y in values.items() if x != "per_env"})
                elif taken := metrics.keys() & now.metrics.keys():
                    raise ValueError(f"An extension's metric {min(taken)!r} needs another name.")
            state = changes.with_values(now.state, part, values)
            now = now._replace(state=state, metrics=now.metrics | metrics)
        return now

    def environment(self, state: TrainState) -> EnvSpec:
        """Return the environment for this update's rollout, which may depend on the state."""
        env = self._setup.env
        if isinstance(env, Against) and self._setup.players.past_selves:
            env = env.facing(state.extensions.common["opponents"])
        if self._having("at_reset"):
            env = with_revised_draws(env, partial(self._revised_draw, state))
        return env

    def _revised_draw(
        self, state: TrainState, key: Array, drawn: dict[str, PyTree]
    ) -> dict[str, PyTree]:
        for part in self._having("at_reset"):
            call = Call(self._setup, UpdateSoFar(state, key, {}, {}), part, "at_reset")
            with self._naming_the_method(call):
                drawn = changes.revised_draw(self._result(call, dict(drawn)), drawn)
        return drawn

    def add_losses(
        self, loss: Loss, state: TrainState, policy: Policy, batch: Batch, key: Array
    ) -> Loss:
        """Return `loss` plus the extensions' losses. Copies of samples are left out of its KL."""
        if batch.data is None:  # no extension has a loss, and none has added samples
            return loss

        def total(params: Params, minibatch: Batch) -> tuple[Array, Metrics]:
            losses, metrics = loss(params, minibatch)
            old = minibatch.transposed()
            # Augmented samples don't start at a ratio of 1, so leave them out of these two.
            weight = old.data["original"]
            for name in metrics.keys() & {"approx_kl", "clip_fraction"}:
                metrics[name] = jnp.where(weight > 0, weight * metrics[name], 0)
            # Each gradient step gets its own key, from a hash of which samples it has.
            places = old.data["place"].ravel().astype(jnp.uint32)
            weights = jax.random.bits(key, places.shape, jnp.uint32)
            step_key = jax.random.fold_in(key, (places * weights).sum(dtype=jnp.uint32))
            trained = state.params | {x: params[x] for x in params if x == "extensions"}
            now = UpdateSoFar(state.replace(params=trained), step_key, {}, {})
            fast, plain = (x.replace(params=params) for x in (policy, self._setup.policy(state)))
            for part in self._having("loss"):
                call = Call(self._setup, now, part, "loss")
                with self._naming_the_method(call):
                    given = self._result(call, Minibatch(fast, plain, old, call))
                    added = contract.one_or_each("the loss", given.get("loss", 0.0), losses.shape)
                    own = contract.checked_metrics(given.get("metrics", {}), metrics, losses.shape)
                name = f"{part.partition('.')[2]}/loss"
                own[name] = added
                metrics |= {x: y if old.weight is None else y * old.weight for x, y in own.items()}
                losses += metrics[name]
            return losses, metrics

        return total

    def _having(self, hook: str) -> list[str]:
        return [part for part, x in self._by_part.items() if callable(getattr(x, hook, None))]

    def _result(self, call: Call, *arguments: Any) -> dict[str, Any]:
        update = Update(call)
        extension = with_numbers(call.part, self._by_part[call.part], update.scheduled_hparams)
        return contract.changes_of(call.hook, getattr(extension, call.hook)(update, *arguments))

    @contextmanager
    def _naming_the_method(self, call: Call) -> Iterator[None]:
        """Start the message of any error in a custom extension with its class and method."""
        try:
            yield
        except Exception as error:
            if not call.is_custom:
                raise
            arguments = _ARGUMENTS.get(call.hook, "update")
            method = f"{type(self._by_part[call.part]).__name__}.{call.hook}({arguments})"
            problem = error if type(error) is ValueError else summarize(error)
            raise ValueError(f"In {method}: {problem}") from error


class Hooks:
    """The four points of one update at which extensions run, in the order that it calls them.

    The object remembers what each point was shown, so that later ones can show it too.
    """

    def __init__(self, extensions: Extensions, state: TrainState, key: Array) -> None:
        self._extensions, self._now = extensions, UpdateSoFar(state, key, {}, {})

    def before_update(self, state: TrainState) -> TrainState:
        self._now = self._call("before_update", state=state)
        self._scheduled = self._now.state.hparams
        return self._now.state

    def after_rollout(self, state: TrainState, rollout: Rollout) -> tuple[TrainState, Array]:
        """Return the state, and the rewards to learn from."""
        if self._extensions.reads_next_obs:
            rollout = with_next_obs(rollout)
        self._now = self._call("after_rollout", state=state, rollout=rollout)
        assert self._now.rollout
        return self._now.state, self._now.rollout.reward

    def after_advantages(
        self, state: TrainState, policy: Policy, targets: Targets, batch: Batch
    ) -> tuple[TrainState, Batch]:
        """Return the state, and the batch with any samples that were changed or added."""
        if not self._extensions.has_custom:
            return state, batch
        self._before_advantages = self._now._replace(state=state)
        after = self._call("after_advantages", state=state, targets=targets)
        # Only the batch keeps the changes to samples, so statistics are of the real rollout.
        self._now = self._now._replace(targets=targets, metrics=after.metrics)
        return after.state, self._batch(policy, after)

    def batch_again(self, policy: Policy, targets: Targets, batch: Batch) -> Batch:
        """Repeat `after_advantages` with new targets, and keep only its changes to the samples."""
        if not self._extensions.has_custom:
            return batch
        before = self._before_advantages._replace(targets=targets)
        return self._batch(policy, self._extensions.call("after_advantages", before))

    def _batch(self, policy: Policy, after: UpdateSoFar) -> Batch:
        rollout, targets, own = changes.all_samples(policy, after)
        data = None
        if self._extensions.with_losses or after.more_samples:
            steps, envs = jnp.indices(rollout.reward.shape)
            versions, width = 1 + len(after.more_samples), rollout.reward.shape[1]
            data = {"next_obs": rollout.next_obs, "place": steps * width + envs, "own": own}
            data["original"] = jnp.where(envs < width // versions, jnp.float32(versions), 0)
        return make_batch(policy, rollout, targets, data)

    def after_update(self, state: TrainState, metrics: Metrics) -> tuple[TrainState, Metrics]:
        """Return the state, and the update's metrics together with the extensions' own."""
        if twice := metrics.keys() & self._now.metrics.keys():
            raise ValueError(f"An extension's loss needs another name for {min(twice)!r}.")
        metrics = self._now.metrics | metrics
        now = self._call("after_update", state=state, metrics=metrics, scheduled=self._scheduled)
        return now.state, now.metrics

    def _call(self, hook: str, **news: Any) -> UpdateSoFar:
        return self._extensions.call(hook, self._now._replace(**news))
