"""The kernel's own source against plain JAX, in parameters, Adam's state and every metric."""

from functools import partial

import jax
import numpy as np
import pytest

from purejaxppo.backends.gpu.plan import MAX_DEPTH, MAX_OUTPUTS, MAX_WIDTH
from purejaxppo.backends.gpu.steps import TOLERANCES, differences, synthetic_inputs
from tests.backends.gpu.cases import Sized, traced_update
from tests.helpers import assert_close, assert_same_bits, pick

KINDS = ("discrete", "masked", "gaussian")
TAKEN, SKIPPED, KL = -2, -1, 3


def both_ways(update, launch, *agents):
    inputs = jax.tree.map(lambda *x: np.stack(x), *agents)
    found = jax.device_get(jax.jit(partial(update.fused, launch))(inputs))
    expected = jax.jit(jax.vmap(update.plain))(inputs)
    assert_same_bits(found.rows[..., TAKEN:], expected.rows[..., TAKEN:])
    assert_same_bits(found.opt_state.steps, expected.opt_state.steps)
    # Only the metrics of the steps that were taken are ever read.
    taken = found.rows[..., TAKEN] > 0
    assert_close(found.rows[taken], expected.rows[taken], 1e-3, 1e-5)
    assert_close(
        (found.params, found.opt_state.mean), (expected.params, expected.opt_state.mean), 1e-3, 2e-6
    )
    assert_close(found.opt_state.mean_square, expected.opt_state.mean_square, 1e-3, 1e-9)
    return found


def with_hparams(inputs, **numbers):
    return inputs._replace(hparams=inputs.hparams | {k: np.float32(x) for k, x in numbers.items()})


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_settings(seed, launch):
    random = np.random.default_rng(seed)

    def size(limit):
        return int(np.exp(random.uniform(0, np.log(limit + 1))))

    env = Sized(size(MAX_WIDTH), 1 + size(MAX_OUTPUTS - 1), KINDS[seed % 3])
    update, like = traced_update(
        env,
        hidden_sizes=tuple(1 + size(MAX_WIDTH - 1) for _ in range(seed % (MAX_DEPTH + 1))),
        shared_trunk=seed % 4 > 0 and seed % 5 < 2,
        activation=("tanh", "relu")[seed // 3 % 2],
        clip_value=bool(seed // 2 % 2),
        num_steps=int(random.integers(3, 40)),
    )

    def agent(number):
        inputs = synthetic_inputs(like, 100 * seed + number)
        ranges = {"clip_eps": (0.1, 0.4), "vf_coef": (0.1, 1), "ent_coef": (0, 0.3)}
        numbers = {name: random.uniform(*limits) for name, limits in ranges.items()}
        # The first agent's gradient is clipped, and the second's is not.
        limit, rate = (0.1, np.inf)[number], random.uniform(1e-4, 3e-3)
        return with_hparams(inputs, max_grad_norm=limit, learning_rate=rate, **numbers)

    found = both_ways(update, launch, agent(0), agent(1))
    assert found.rows[..., TAKEN].all()


def test_acrobot_from_a_new_optimiser(launch):
    update, like = traced_update("Acrobot-v1", hidden_sizes=(64, 64))
    inputs = synthetic_inputs(like)
    inputs = inputs._replace(opt_state=jax.tree.map(np.zeros_like, inputs.opt_state))
    assert both_ways(update, launch, inputs).opt_state.steps == 4


@pytest.mark.parametrize("kind", ["discrete", "gaussian"])
def test_a_step_that_is_not_finite_is_dropped_for_its_agent_alone(kind, launch):
    update, like = traced_update(Sized(kind=kind), activation="relu")
    clean = synthetic_inputs(like)._replace(
        minibatches=np.arange(64, dtype="i").reshape(4, 16) % 32
    )

    def spoiled(name, value):
        array = np.array(jax.tree.leaves(getattr(clean.batch, name))[0])
        array[3] = value
        field = (array,) if name == "obs" else array
        return clean._replace(batch=clean.batch._replace(**{name: field}))

    faults = spoiled("obs", np.nan), spoiled("advantage", np.inf), spoiled("target", np.nan)
    found = both_ways(update, launch, clean, *faults, with_hparams(clean, learning_rate=np.nan))
    assert found.rows[..., SKIPPED].tolist() == [[0] * 4, *[[1, 0, 1, 0]] * 3, [1] * 4]
    assert_same_bits(pick(found.params, -1), clean.params)


def test_target_kl_stops_its_step_and_all_later_ones(launch):
    update, like = traced_update(Sized())
    inputs = synthetic_inputs(like)._replace(
        minibatches=np.arange(64, dtype="i").reshape(4, 16) % 32
    )
    log_prob = inputs.batch.log_prob - 3 * (np.arange(32) >= 16).astype("f")
    inputs = inputs._replace(batch=inputs.batch._replace(log_prob=log_prob))
    found = both_ways(update, launch, inputs, with_hparams(inputs, target_kl=1))
    assert (found.rows[0, :, KL] > 1).tolist() == [False, True, False, True]
    assert found.opt_state.steps.tolist() == [104, 101]


def test_a_state_with_no_legal_action(launch):
    update, like = traced_update(Sized(3, 5, "masked"))
    inputs = synthetic_inputs(like)
    fields = zip(inputs.policy.observations.fields, inputs.batch.obs, strict=True)
    obs = tuple(np.zeros_like(x) if field.is_mask else x for field, x in fields)
    found = both_ways(update, launch, inputs._replace(batch=inputs.batch._replace(obs=obs)))
    assert_close(found.rows[0, :, 2], np.full(4, np.log(5)))


@pytest.mark.parametrize(("kind", "activation"), [("discrete", "tanh"), ("gaussian", "relu")])
def test_tf32_stays_well_inside_the_first_use_check(kind, activation, launch, default_precision):
    settings = {"hidden_sizes": (64, 64), "activation": activation, "num_steps": 64}
    update, like = traced_update(Sized(6, 3, kind), **settings)
    assert update.plan.precision == "tf32"
    assert 1e-5 < max(differences(update, launch, like, 1).values()) < TOLERANCES[activation] / 4
