"""The networks of learned rewards, and the optimiser loop that fits them.

A reward network maps a transition to one number. It is stored as a `Policy` whose observation is
the transition and whose single logit is that number, so it shares the policies' layers,
normalisation and file format.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.agent.distributions import DiscreteActions
from purejaxppo.agent.networks.builtin import make_network
from purejaxppo.agent.networks.modules import ContractError, Module, as_module
from purejaxppo.agent.observations import Observations, network_inputs, updated_obs_moments
from purejaxppo.agent.policy import Policy, forward
from purejaxppo.config import CNN, Config, built_in_name, check_field, checks
from purejaxppo.core.normalize import finite_moments, for_observations, initial_moments
from purejaxppo.core.types import ObsMoments, Params, PyTree
from purejaxppo.envs import EnvSpec
from purejaxppo.loop.validation import static
from purejaxppo.rewards.data import Transitions
from purejaxppo.rewards.validation import action_fields
from purejaxppo.util import replicas
from purejaxppo.util.errors import unknown_name

INPUTS = ("obs", "action", "next_obs")
_ONE_NUMBER = DiscreteActions(1, jnp.dtype("int32"))  # the single logit is the reward


def check_inputs(name: str, value: Any) -> tuple[str, ...]:
    """Check which parts of a transition a network reads, and return them in a fixed order."""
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
    """Describe the network's inputs. They have no action mask and nothing privileged."""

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
    """Adapts a custom module that returns one number, so that it looks like an actor-critic."""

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
    """Wrap a custom module in `ScalarModule`, and return a built-in choice unchanged."""
    is_built_in = network is None or isinstance(network, str | CNN)
    return network if is_built_in else ScalarModule(as_module(network))


class NetworkBuilder:
    """Builds reward networks. The constructor raises `ValueError` if one can't read the inputs."""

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
        # A custom module may want raw tokens or pixels.
        self._normalized = config.normalize_obs or not isinstance(choice, ScalarModule)
        defaults = Config(env=config.env, hidden_sizes=tuple(sizes), normalize_obs=self._normalized)
        self._network = make_network(defaults, self._layout, _ONE_NUMBER, choice).with_critic(False)

    def build(self, key: Array, transitions: Transitions, valid: Array) -> Policy:
        """Return a network with new weights, which normalises by the `valid` transitions."""
        moments = moments_of(self._layout, transitions, valid) if self._normalized else None
        rows = network_inputs(self._layout.flatten(transitions), moments)
        params = self._network.init(key, tuple(x[:1] for x in rows))
        return Policy(params, moments, None, _ONE_NUMBER, self._layout, self._network)


def with_updated_moments(net: Policy, transitions: Transitions) -> Policy:
    """Add the transitions to the running statistics that normalise the network's inputs."""
    rows = net.observations.flatten(transitions)
    moments, _ = updated_obs_moments(net.obs_moments, rows)
    return net.replace(obs_moments=moments)


def output(net: Policy, transitions: Transitions) -> Array:
    """Return the network's number for each transition."""
    return forward(net, net.observations.flatten(transitions)).actor.location[..., 0]


def moments_of(observations: Observations, obs: PyTree, valid: Array) -> ObsMoments:
    """Return the mean and variance of the `valid` rows. Privileged parts start unmeasured."""
    moments = []
    flat = observations.flatten(obs, needs_privileged=False)
    for field, rows in zip(observations.fields, flat, strict=True):
        rows = jnp.where(valid[..., None], rows, jnp.nan).reshape(-1, field.size)
        with replicas.along(None):  # every replica has all of this data
            measured = finite_moments(rows)
        measured = initial_moments(measured.mean) if field.is_privileged else measured
        moments.append(for_observations(measured) if field.is_quantity else None)
    return tuple(moments)


def check_unless_traced(name: str, value: Any, check: checks.Check) -> Any:
    """Check a number's range, which can't be done while it is traced, as under `vmap`."""
    return value if isinstance(value, jax.core.Tracer) else check(name, value)


def minimise(
    loss: Callable[[Params, Array], Array],
    params: Params,
    key: Array,
    steps: int,
    learning_rate: float,
    weight_decay: float = 0.0,
) -> tuple[Params, Array]:
    """Run AdamW, with a learning rate that falls linearly to 0. Return the params and the losses.

    `loss(params, key)` draws its own minibatch with the key.
    """
    steps = checks.count("steps", static("steps", steps))
    learning_rate = check_unless_traced("learning_rate", learning_rate, checks.number(0))
    weight_decay = check_unless_traced("weight_decay", weight_decay, checks.number(0))
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(lambda done: learning_rate * (1 - done / steps), weight_decay=weight_decay),
    )

    def step(carry: tuple[Params, PyTree], key: Array) -> tuple[PyTree, Array]:
        params, opt_state = carry
        value, grads = jax.value_and_grad(loss)(params, key)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), value

    start = params, optimizer.init(params)
    (params, _), losses = jax.lax.scan(step, start, jax.random.split(key, steps))
    return params, losses
