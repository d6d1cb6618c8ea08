"""A network that gives a transition one number.

It is held as a `Policy` whose observation is the transition and whose one logit is that number, so
it has a policy's layers, normalisation and file.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purejaxppo.agent.distributions import DiscreteActions
from purejaxppo.agent.networks.build import make_network
from purejaxppo.agent.networks.modules import ContractError, Module, as_module
from purejaxppo.agent.observations import Observations, network_inputs, updated_obs_moments
from purejaxppo.agent.policy import Policy, forward
from purejaxppo.config import CNN, Config, built_in_name, check_field
from purejaxppo.core.types import PyTree
from purejaxppo.envs import EnvSpec
from purejaxppo.rewards.data import Transitions
from purejaxppo.rewards.fitting import moments_of
from purejaxppo.rewards.validation import action_fields
from purejaxppo.util.errors import unknown_name

INPUTS = ("obs", "action", "next_obs")
_ONE_NUMBER = DiscreteActions(1, jnp.dtype("int32"))


def check_inputs(name: str, value: Any) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not names:
        raise ValueError(f"{name}={value!r} must name some of {', '.join(INPUTS)}.")
    for given in names:
        if given not in INPUTS:
            raise unknown_name(f"entry of {name}", given, INPUTS)
    return tuple(x for x in INPUTS if x in names)


def check_reward_network(name: str, value: Any) -> Any:
    if built_in_name("network", check_field("network", value)) == "gru":
        raise ValueError(
            f"{name} can't be recurrent: a reward model sees one transition at a time."
        )
    return value


def layout_of(env: EnvSpec, inputs: Sequence[str]) -> Observations:
    """A reward reads what the actor does, so demonstrations need nothing privileged."""

    def under(root: str) -> PyTree:
        if root == "action":
            return action_fields(env.default_actions, (root,))
        fields = [
            None if x.is_mask or x.is_privileged else replace(x, path=(root, *x.path))
            for x in env.observations.fields
        ]
        return env.observations.nested(fields)

    fields, structure = jax.tree.flatten({root: under(root) for root in inputs})
    return Observations(tuple(fields), structure)


@dataclass(frozen=True)
class ScalarModule:
    """A user's module from a transition to a number, under the contract for a policy's."""

    module: Module
    recurrent = False

    def __str__(self) -> str:
        return str(self.module)

    def init(self, key: Array, transition: PyTree) -> dict[str, PyTree]:
        return self.module.init(key, transition)

    def apply(self, weights: PyTree, transition: PyTree) -> tuple[Array, Array]:
        result, batch = self.module.apply(weights, transition), len(jax.tree.leaves(transition)[0])
        if getattr(result, "shape", None) not in ((batch,), (batch, 1)):
            raise ContractError(
                f"as a reward it must map a dict of {' and '.join(transition)} to one array of "
                f"shape [batch], but {batch} rows gave {jax.tree.map(jnp.shape, result)}"
            )
        return result, result


def as_scalar_module(network: Any) -> Any:
    is_built_in = network is None or isinstance(network, str | CNN)
    return network if is_built_in else ScalarModule(as_module(network))


class Blueprint:
    """Raises `ValueError` if the network doesn't suit the inputs."""

    def __init__(
        self,
        config: Config,
        env: EnvSpec,
        inputs: Sequence[str],
        network: Any,
        sizes: Sequence[int],
    ) -> None:
        choice = as_scalar_module(network)
        self._layout = layout_of(env, inputs)
        # A user's own module may want tokens or pixels as they are.
        self._normalized = config.normalize_obs or not isinstance(choice, ScalarModule)
        usual = Config(env=config.env, hidden_sizes=tuple(sizes), normalize_obs=self._normalized)
        self._network = make_network(usual, self._layout, _ONE_NUMBER, choice).with_critic(False)

    def build(self, key: Array, transitions: Transitions, real: Array) -> Policy:
        """Build it with new weights, and the moments of the `real` transitions."""
        moments = moments_of(self._layout, transitions, real) if self._normalized else None
        rows = network_inputs(self._layout.flatten(transitions), moments)
        params = self._network.init(key, tuple(x[:1] for x in rows))
        return Policy(params, moments, None, _ONE_NUMBER, self._layout, self._network)


def with_more_moments(net: Policy, transitions: Transitions) -> Policy:
    rows = net.observations.flatten(transitions)
    moments, _ = updated_obs_moments(net.obs_moments, rows)
    return net.replace(obs_moments=moments)


def output(net: Policy, transitions: Transitions) -> Array:
    return forward(net, net.observations.flatten(transitions)).actor.location[..., 0]
