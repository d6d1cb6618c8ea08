"""Made-up inputs, on which a kernel is compared with plain JAX."""

from typing import Any, NamedTuple

import jax
import numpy as np

from purejaxppo.agent.observations import Field
from purejaxppo.agent.policy import Policy, forward
from purejaxppo.backends.update import Inputs
from purejaxppo.core.types import Flat, Params, PyTree


class Corner(NamedTuple):
    """The sizes of what is made up. With the defaults, it is like an ordinary update."""

    params: float = 1
    obs: float = 1
    log_std: float = 0
    log_ratio: float = 0.6  # a quarter of the samples have this, and a quarter have minus this
    advantage: float = 1
    value_error: float = 1
    adam_steps: float = 100
    learning_rate: float = 3e-3  # of all the steps together
    max_grad_norm: float = 0.5
    target_kl: float = np.inf


_ORDINARY = Corner()
_HPARAMS = {"clip_eps": 0.2, "vf_coef": 0.7, "ent_coef": 0.3}


def made_up_network(
    fields: tuple[Field, ...], params: Params, obs: Flat, seed: Any, corner: Corner
) -> tuple[Params, Flat]:
    """Fill the shapes of a network's parameters and of its observations."""
    random = np.random.default_rng(seed)

    def weights(x: Any) -> np.ndarray:
        return _drawn(random, x, corner.params * (x.shape[0] ** -0.5 if x.ndim == 2 else 0.1))

    params = jax.tree.map(weights, params)
    if "log_std" in params["actor"]:
        params["actor"]["log_std"] = params["actor"]["log_std"] / corner.params + corner.log_std
    return params, tuple(
        _drawn(random, x, corner.obs if field.is_quantity else None)
        for field, x in zip(fields, obs, strict=True)
    )


def made_up(like: Inputs, seed: int = 0, corner: Corner = _ORDINARY) -> Inputs:
    """Fill the shapes of `like`. Some samples are clipped, and none is near to it."""
    random, (steps, size) = np.random.default_rng(seed), like.minibatches.shape
    fields = like.policy.observations.fields
    params, obs = made_up_network(fields, like.params, like.batch.obs, random, corner)
    policy = jax.tree.map(lambda x: random.uniform(0.5, 1, x.shape).astype(x.dtype), like.policy)
    batch = jax.tree.map(lambda x: _drawn(random, x, 1), like.batch)._replace(obs=obs)
    acted = jax.device_get(_act(policy.replace(params=params), batch))
    moves = np.resize(np.float32([-1, 0, 0, 1]), acted.value.shape)
    batch = acted._replace(
        log_prob=acted.log_prob + corner.log_ratio * moves,
        advantage=corner.advantage * (1 + batch.advantage),
        target=acted.value + corner.value_error * (1 + batch.target),
        value=acted.value + 0.6 * random.permuted(moves),
    )
    # With a mean square that is already large, a step is in proportion to its gradient.
    adam = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like.adam)
    square = adam.mean_square + (1e-4 if corner.adam_steps else 0)
    adam = adam.replace(steps=adam.steps + corner.adam_steps, mean_square=square)
    numbers = _HPARAMS | corner._asdict() | {"learning_rate": corner.learning_rate / steps}
    hparams = {name: np.float32(numbers.get(name, 0.9)) for name in like.hparams}
    # Each minibatch is a run of samples, and so has an even share of the moves.
    runs = np.arange(steps * size).reshape(steps, size) % batch.size
    inputs = Inputs(params, adam, random.permuted(runs, axis=1), hparams, policy, batch)
    return jax.tree.map(lambda x, shape: np.asarray(x, shape.dtype), inputs, like)


def _drawn(random: np.random.Generator, like: Any, scale: float | None) -> np.ndarray:
    """Return normal numbers of this scale, or zeros and ones for what has no scale."""
    if scale is None or like.dtype.kind != "f":
        return (random.random(like.shape) < 0.7).astype(like.dtype)
    return (scale * random.standard_normal(like.shape, np.float32)).astype(like.dtype)


@jax.jit
def _act(policy: Policy, batch: PyTree) -> PyTree:
    """Give the batch the policy's own outputs and actions. Its `actor` is the noise for them."""

    def time_major(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.swapaxes(0, 1), tree) if policy.network.recurrent else tree

    obs, ended, noise = time_major((batch.obs, batch.ended, batch.actor.location))
    with jax.default_matmul_precision("highest"):
        actor, value, *_ = forward(policy, obs, batch.first_carry, ended)
    action = policy.actions.sample(actor, noise)
    action, log_prob, value = time_major((action, policy.actions.log_prob(actor, action), value))
    return batch._replace(action=action, log_prob=log_prob, value=value)
