"""Fitting a user's policy to a run or an environment, or saying why it doesn't fit."""

from dataclasses import replace
from typing import Any, cast

import jax
import jax.numpy as jnp

from purejaxppo.agent.distributions import BoxActions
from purejaxppo.agent.families import distribution_of, space_of, with_distribution
from purejaxppo.agent.mixed import Actions, MixedActions, boxes_in
from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.agent.observations import Observations
from purejaxppo.agent.policy import Policy
from purejaxppo.agent.policy_files import check_is_one


def started_from(given: Policy, fresh: Policy) -> Policy:
    """Prepare a user's policy as the start of a run.

    Args:
        given: The policy to start from.
        fresh: A newly initialised policy for the run's config. If either of the two has no critic,
            the result has the critic and the reward normaliser of this one.

    Raises:
        ValueError: If the two differ in a setting that gives the parameters their meaning.
    """
    if not isinstance(given, Policy):
        raise ValueError(f"policy must be a Policy, from Trainer.policy, not {type(given)}.")
    given = obeying_mask(given, fresh.observations)

    def settings(policy: Policy) -> dict[str, object]:
        return {
            "observations": policy.observations,
            "normalize_obs": policy.obs_moments is not None,
            "Q-values": policy.epsilon is not None,
            "actions": _layout_of_outputs(space_of(policy.actions)),
            "squash_actions": getattr(policy.actions, "squashed", False),
            "distribution": type(policy.actions).__name__.removesuffix("Actions"),
            "state_dependent_std": getattr(policy.network, "state_dependent_std", False),
            "network": policy.network.with_critic(True),
            "parameter shapes": jax.tree.map(jnp.shape, policy.params),
            "normalize_reward": policy.return_moments is not None,
        }

    if not ((given.network.has_critic and fresh.network.has_critic) or given.epsilon is not None):
        # No trained critic carries over, so the scale of its rewards is of no use either.
        params = {**given.params, "critic": fresh.params["critic"]}
        given = given.replace(params=params, return_moments=fresh.return_moments)
    wanted = settings(fresh)
    for name, got in settings(given).items():
        if got != (expected := wanted[name]):
            raise ValueError(
                f"policy has {name} {got}, but this config has {expected}. Use the settings that "
                "it was trained with."
            )
    return given


def playing_in(policy: Policy, observations: Observations, space: Actions) -> Policy:
    """Prepare a user's policy to act in an environment, with that environment's action bounds.

    Raises:
        ValueError: If the policy was trained on other observation or action spaces.
    """
    check_is_one(policy)
    policy, trained_on = obeying_mask(policy, observations), space_of(policy.actions)
    squashed = any(box.squashed for box in boxes_in(trained_on))
    space = jax.tree.map(lambda box: box.replace(squashed=squashed), space, is_leaf=_is_box)
    got = policy.observations, describe_space(trained_on)
    expected = observations, describe_space(space)
    if got != expected:
        raise ValueError(f"The policy has the spaces {got}, but the config has {expected}.")
    return policy.replace(actions=with_distribution(space, distribution_of(policy.actions)))


def obeying_mask(policy: Policy, observations: Observations) -> Policy:
    """Make a policy that was trained without an action mask obey the one in `observations`."""
    mask = observations.added_mask
    if mask is None or policy.observations.added_mask is not None:
        return policy
    added, network = len(jax.tree.leaves(mask)), cast(Any, policy.network)
    network = replace(network, observations=network.observations.with_mask(mask))
    if isinstance(network, ActorCritic) and (stacks := network.layers.convolutions):
        layers = replace(network.layers, convolutions=stacks + ((),) * added)
        network = replace(network, layers=layers)
    return policy.replace(
        observations=policy.observations.with_mask(mask),
        obs_moments=policy.obs_moments and policy.obs_moments + (None,) * added,
        network=network,
    )


def _layout_of_outputs(space: Actions) -> str | None:
    """Describe mixed actions, whose outputs could be as many and yet mean other things."""
    return describe_space(space) if isinstance(space, MixedActions) else None


def _is_box(space: object) -> bool:
    return isinstance(space, BoxActions)


def describe_space(space: Actions) -> str:
    """Describe an action space by what the actor's outputs depend on, so without its bounds."""
    if isinstance(space, BoxActions):
        return f"Box{space.shape}"
    if isinstance(space, MixedActions):
        return str(jax.tree.unflatten(space.structure, map(describe_space, space.parts)))
    return " and ".join(f"Discrete({x.size})" for x in getattr(space, "parts", [space]))
