"""Applying what an extension's method returns to the state, the rollout and the samples."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.agent.fitting import started_from
from purejaxppo.agent.policy import Policy, forward
from purejaxppo.core.types import ExtensionStates, PyTree, Rollout, Targets, TrainState
from purejaxppo.envs.model_params import named_in, naming
from purejaxppo.extensions import contract
from purejaxppo.extensions.optimizer_resets import whole_mask, with_optimizer_reset
from purejaxppo.extensions.update import Call, Update, UpdateSoFar
from purejaxppo.loop.setup import with_policy
from purejaxppo.util.errors import unknown_name
from purejaxppo.util.replicas import agreed


def first_values(call: Call, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check what `init` returned."""
    update = Update(call)
    count, policy = (update.num_envs,), given.get("policy")
    return {
        "state": contract.as_arrays("state", given.get("state")),
        "per_env": contract.starting_with("per_env", given.get("per_env"), count, "[num_envs]"),
        "params": contract.trainable(given.get("params")),
        "policy": policy and started_from(policy, update.policy),
    }


def next_values(call: Call, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check the changes to the state. Partial `hparams` and `env_params` are completed."""
    update = Update(call)
    values = {
        name: contract.like(name, given[name], getattr(update, name))
        for name in ("state", "per_env", "params", "policy")
        if name in given
    }
    if "hparams" in given:
        if not isinstance(given["hparams"], Mapping):
            raise ValueError("hparams must be a dict of those that change.")
        for name in given["hparams"]:
            if name not in update.hparams:
                raise unknown_name("hyperparameter", name, update.hparams)
        old = dict(update.hparams)
        values["hparams"] = contract.like("hparams", old | dict(given["hparams"]), old)
    if "env_params" in given:
        params = call.setup.env.params(given["env_params"], over=update.env_params)
        like = naming(update.env_params, named_in(params))
        values["env_params"] = contract.like("env_params", params, like)
    return values


def revised_draw(given: Mapping[str, Any], drawn: dict[str, PyTree]) -> dict[str, PyTree]:
    """Put what `at_reset` returned in the place of the values that were drawn for an episode."""
    chosen = given.get("env_params", {})
    if not isinstance(chosen, Mapping):
        raise ValueError("env_params must be a dict of the drawn values that change.")
    if unknown := [name for name in chosen if name not in drawn]:
        raise unknown_name("field that randomize draws", unknown[0], drawn)
    revised: dict[str, PyTree] = contract.like("env_params", drawn | dict(chosen), drawn)
    return revised


def with_optimizer(call: Call, state: TrainState, given: Mapping[str, Any]) -> TrainState:
    """Apply any `reset_optimizer`."""
    if "reset_optimizer" not in given:
        return state
    if call.setup.config.teams:
        raise ValueError("reset_optimizer can't be used with teams.")
    mask = agreed(whole_mask(given["reset_optimizer"], state.params))
    return with_optimizer_reset(call.setup.config, state, mask)


def with_values(state: TrainState, part: str, values: Mapping[str, Any]) -> TrainState:
    """Store the checked values of the extension `part` in the state."""

    def with_entry(entries: dict[str, PyTree], key: str, name: str) -> dict[str, PyTree]:
        return entries if values.get(name) is None else entries | {key: values[name]}

    common, by_env = state.extensions.common, state.extensions.by_env
    own = with_entry(state.params.get("extensions", {}), part.partition(".")[2], "params")
    state = state.replace(
        extensions=ExtensionStates(
            with_entry(common, part, "state"), with_entry(by_env, part, "per_env")
        ),
        params=state.params | ({"extensions": own} if own else {}),
        **{name: values[name] for name in ("hparams", "env_params") if name in values},
    )
    return state if values.get("policy") is None else with_policy(state, values["policy"])


def with_samples(call: Call, given: Mapping[str, Any]) -> UpdateSoFar:
    """Apply the changes to the rollout, its targets, and the data for a loss."""
    update, now = Update(call), call.now
    if "reward" in given:
        assert now.rollout
        reward = contract.like("reward", given["reward"], update.reward)
        now = now._replace(rollout=now.rollout._replace(reward=reward))
    if "data" in given:
        shape, axes = update.reward.shape, "[num_steps, num_envs]"
        data = contract.starting_with("data", given["data"], shape, axes)
        if isinstance(data, dict) and isinstance(update.data, dict):
            data = update.data | data
        now = now._replace(data=now.data | {call.part: data})
    if rewritten := {name: given[name] for name in contract.OF_SAMPLES if name in given}:
        rollout, targets = _rewritten(update.policy, now, rewritten)
        now = now._replace(rollout=rollout, targets=targets)
    more = given.get("more_samples", [])
    for changes in more if isinstance(more, list | tuple) else [more]:
        if not isinstance(changes, Mapping):
            raise ValueError("more_samples must be a dict of what differs in them, or a list.")
        _rewritten(update.policy, now, changes)  # now, so that a mistake names its method
        now = now._replace(more_samples=(*now.more_samples, changes))
    return now


def all_samples(policy: Policy, now: UpdateSoFar) -> tuple[Rollout, Targets, PyTree]:
    """Join the rollout and its copies. A copy adds environments, so sequences stay whole."""
    assert now.rollout
    # A copy stands for its original. The policy that acted may almost never take the copy's
    # action, and a ratio over that probability would explode.
    kept = {"log_prob": now.rollout.log_prob}
    copies = [_rewritten(policy, now, kept | dict(changes)) for changes in ({}, *now.more_samples)]
    if len(copies) == 1:
        return *copies[0], now.data
    steps = ((rollout._replace(first_carry=()), targets, now.data) for rollout, targets in copies)
    rollout, targets, data = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), *steps)
    carry = jax.tree.map(lambda x: jnp.concatenate([x] * len(copies)), copies[0][0].first_carry)
    return rollout._replace(first_carry=carry), targets, data


def _rewritten(
    policy: Policy, now: UpdateSoFar, changes: Mapping[str, Any]
) -> tuple[Rollout, Targets]:
    rollout, targets = now.rollout, now.targets
    assert rollout
    assert targets
    for name, value in changes.items():
        if name in ("obs", "next_obs"):
            flat: Any = contract.flat_like(name, value, policy.observations, rollout.obs)
            rollout = rollout._replace(**{name: flat})
        elif name in ("action", "log_prob"):
            rollout = rollout._replace(**{name: contract.like(name, value, getattr(rollout, name))})
        elif name in ("advantage", "target"):
            targets = targets._replace(**{name: contract.like(name, value, getattr(targets, name))})
        else:
            raise unknown_name("key in more_samples", name, contract.OF_SAMPLES)
    if "obs" in changes:
        ended = rollout.ended if policy.network.recurrent else None
        outputs = forward(policy, rollout.obs, rollout.first_carry, ended)
        actor, value = outputs.actor, outputs.value
        actor = jax.tree.map(lambda x: jnp.broadcast_to(x, actor.location.shape), actor)
        rollout = rollout._replace(actor=actor)
        targets = targets._replace(value=None if targets.value is None else value)
    # The ratio must start at 1, or the KL would stop the update before its first step.
    if changes.keys() & {"obs", "action"} and "log_prob" not in changes:
        rollout = rollout._replace(log_prob=policy.actions.log_prob(rollout.actor, rollout.action))
    return rollout, targets
