"""Before the kernel first runs on a card, it must agree with plain JAX on one made-up update."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from purejaxppo.agent.policy import forward
from purejaxppo.backends.gpu import launch
from purejaxppo.backends.gpu.update import Launch, Update
from purejaxppo.backends.update import METRICS, Inputs, Results

_COPIES = 256  # enough to keep every multiprocessor busy, so that a race can show
# TF32 moves a result by about 0.1%, but it can also switch a relu on or off.
TOLERANCES = {"tanh": 0.02, "relu": 0.1}
_HPARAMS = {"clip_eps": 0.2, "vf_coef": 0.7, "ent_coef": 0.3, "max_grad_norm": 0.5}


@cache
def check_on_card(update: Update, structure: Any, shapes: Any, agents: int, card: Any) -> None:
    """Raise `ValueError` if they differ. With the run's shapes, it tries the run's binary."""
    like = structure.unflatten(jax.ShapeDtypeStruct(*shape) for shape in shapes)

    def measure() -> dict[str, float]:
        with jax.default_device(card):
            return differences(update, launch.launch, like, min(agents, _COPIES))

    # A new thread has none of the caller's traces, meshes or debugging switches.
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(measure).result()
    tolerance = TOLERANCES[update.plan.activation]
    if faults := [f"{name} by {x:.0%}" for name, x in found.items() if not x <= tolerance]:
        raise ValueError(
            f"kernel='fused' can't be used, because on this {card.device_kind} the GPU kernel "
            f"differs from plain JAX: {', '.join(faults)}. Set kernel='xla'."
        )


def differences(update: Update, launch: Launch, like: Inputs, copies: int) -> dict[str, float]:
    """Return how far apart the two are in each result, as a share of its size in plain JAX."""
    inputs = made_up(like)
    expected = jax.jit(replace(update, precision="highest").plain)(inputs)
    many = jax.tree.map(lambda x: jnp.broadcast_to(x, (copies, *x.shape)), inputs)
    results = jax.device_get(jax.jit(partial(update.fused, launch))(many))
    first = jax.tree.map(lambda x: x[0], results)
    wanted, found = _changes(inputs, expected), _changes(inputs, first)
    shares = {
        name: float(np.linalg.norm(found[name] - x) / (np.linalg.norm(x) + 1e-9))
        for name, x in wanted.items()
    }
    # Every program does the same sums in the same order, so only a race can tell them apart.
    alike = all(np.array_equal(x[1:], x[:-1], equal_nan=True) for x in jax.tree.leaves(results))
    return shares | {"copies of one agent": 0.0 if alike else 1.0}


def made_up(like: Inputs, seed: int = 0) -> Inputs:
    """Fill the shapes of `like`. Some samples are clipped, and none is near to it."""
    random = np.random.default_rng(seed)

    def normal(x: Any, scale: float = 1.0) -> np.ndarray:
        return (scale * random.standard_normal(x.shape)).astype(x.dtype)

    def bits(x: Any) -> np.ndarray:
        return (random.random(x.shape) < 0.7).astype(x.dtype)

    def moved(x: np.ndarray) -> np.ndarray:
        return x + random.choice([-0.6, 0, 0, 0.6], x.shape).astype(x.dtype)

    params, adam, minibatches, hparams, policy, batch = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), like
    )
    params = jax.tree.map(lambda x: normal(x, len(x) ** -0.5 if x.ndim == 2 else 0.1), params)
    obs = tuple(
        normal(x) if field.is_quantity and x.dtype.kind == "f" else bits(x)
        for field, x in zip(policy.observations.fields, batch.obs, strict=True)
    )
    policy = policy.replace(obs_moments=None)

    @jax.jit
    def act(params: Any, obs: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            actor, value, *_ = forward(policy.replace(params=params), obs)
        noise = policy.actions.noise(jax.random.key(seed), value.shape)
        action = policy.actions.sample(actor, noise)
        return actor, action, policy.actions.log_prob(actor, action), value

    actor, action, log_prob, value = jax.device_get(act(params, obs))
    batch = batch._replace(obs=obs, actor=actor, action=action, log_prob=moved(log_prob))
    batch = batch._replace(advantage=1 + normal(value), target=value + 1 + normal(value))
    # With a mean square that is already large, a step is in proportion to its gradient.
    adam = adam.replace(steps=adam.steps + 100, mean_square=adam.mean_square + 1e-4)
    numbers = _HPARAMS | {"target_kl": np.inf, "learning_rate": 3e-3 / len(minibatches)}
    hparams = {name: np.float32(numbers.get(name, 1)) for name in hparams}
    minibatches = random.integers(0, len(value), minibatches.shape, minibatches.dtype)
    return Inputs(params, adam, minibatches, hparams, policy, batch._replace(value=moved(value)))


def _changes(before: Inputs, after: Results) -> dict[str, np.ndarray]:
    moved = jax.tree.map(np.subtract, after.params, before.params)
    return {
        **{f"the {part} layers": np.asarray(ravel_pytree(x)[0]) for part, x in moved.items()},
        "Adam's mean": np.asarray(after.adam.mean),
        "Adam's mean square": np.subtract(after.adam.mean_square, before.adam.mean_square),
        **dict(zip((*METRICS, "taken", "skipped"), np.transpose(after.rows), strict=True)),
    }
