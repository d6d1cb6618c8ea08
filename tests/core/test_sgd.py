from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from purejaxppo import make_train, make_trainer
from purejaxppo.backends.cpu.library import instruction_sets
from purejaxppo.backends.cpu.update import fused_adam
from purejaxppo.core.sgd import Optimizer, init_optimizer, plain_adam
from tests.helpers import assert_close, assert_same_bits, keys, pick, tiny_config
from tests.probes import Probe


def one_step(choice, grads, **hparams):
    optimizer = Optimizer(choice, params := {"weights": jnp.zeros(2)})
    flat = optimizer.start(init_optimizer(choice, params, hparams["learning_rate"]))
    return optimizer.step(flat, jnp.array(grads), hparams, jnp.array(True))


@pytest.mark.parametrize(("limit", "moved"), [(1, [-0.06, -0.08]), (np.inf, [-0.3, -0.4])])
def test_the_users_optimiser_comes_after_clipping(limit, moved):
    flat, norm, _ = one_step(optax.sgd, [3.0, 4.0], learning_rate=0.1, max_grad_norm=limit)
    assert_close(flat.flat_params, np.array(moved))
    assert norm == 5


@pytest.mark.parametrize("size", [7, 40_001])
def test_adam_matches_optax_and_ignores_dropped_steps(kernel, size):
    params = {"weights": jnp.linspace(-1, 1, size)}
    grads = np.random.default_rng(0).normal(size=(6, size)).astype("f")
    grads *= np.logspace(-7, 0, size)
    grads[1, -1], wanted = np.nan, np.array([1, 1, 1, 0, 1, 1], bool)
    hparams = {"learning_rate": 0.1, "max_grad_norm": 0.5}

    def ours(instruction_set, grads):
        optimizer = Optimizer(
            "adam", params, partial(fused_adam, instruction_set) if instruction_set else plain_adam
        )
        flat = optimizer.start(init_optimizer("adam", params, 0.1))
        grads = jnp.pad(grads, [(0, 0), (0, len(flat.flat_params) - size)])
        for grad, wish in zip(grads, wanted, strict=True):
            flat, _, _ = optimizer.step(flat, grad, hparams, wish)
        return optimizer.finish(flat)

    reference = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.1, eps=1e-5))
    expected, state = params, reference.init(params)
    for grad in grads[[0, 2, 4, 5]]:
        updates, state = reference.update({"weights": grad}, state)
        expected = optax.apply_updates(expected, updates)
    for name in instruction_sets() if kernel == "fused" else [None]:
        got, got_state = pick(
            jax.jit(jax.vmap(ours, (None, 0)), static_argnums=0)(name, grads[None]), 0
        )
        assert_close(got, expected, atol=1e-5)
        assert_close(got_state.mean, optax.tree.get(state, "mu")["weights"])


def test_a_zero_gradient_is_finite():
    flat, _, finite = one_step("adam", [0.0, 0.0], learning_rate=0.1, max_grad_norm=0.5)
    assert finite
    assert not flat.flat_params.any()


def test_a_limit_that_is_nan_skips_the_step():
    flat, _, finite = one_step("adam", [1.0, 2.0], learning_rate=0.1, max_grad_norm=np.nan)
    assert not finite
    assert not flat.flat_params.any()


def test_a_users_step_that_overflows_is_noticed():
    assert not one_step(optax.sgd, [1e10, 0], learning_rate=1e30, max_grad_norm=np.inf)[2]


def test_the_users_optimiser_sees_the_tree_and_follows_sweeps():
    def frozen_critic(rate):
        parts = {"actor": optax.rmsprop(rate), "critic": optax.set_to_zero()}
        return optax.partition(parts, {"actor": "actor", "shared": "actor", "critic": "critic"})

    train = make_train(tiny_config(Probe(), optimizer=frozen_critic))
    rates = {"learning_rate": jnp.array([0, 0.01])}
    params = jax.jit(jax.vmap(train, (None, 0)))(keys(1)[0], rates).state.params
    still, moved = pick(params, 0), pick(params, 1)
    assert_same_bits(still["critic"], moved["critic"])
    assert not still["actor"]["output"]["bias"].any()
    assert moved["actor"]["output"]["bias"].all()


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda: optax.sgd(0.1), "function from a traced learning rate.*TypeError"),
        (lambda rate: rate, "function from a traced learning rate"),
        (optax.inject_hyperparams(optax.sgd), "would ignore annealing"),
    ],
)
def test_an_unusable_optimiser_is_refused(optimizer, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(make_trainer(tiny_config(Probe(), optimizer=optimizer)).init, keys(1)[0])


def test_muon_evens_out_a_matrixs_step_and_gives_vectors_to_adam():
    params = {"kernel": jnp.zeros((4, 4)), "bias": jnp.zeros(2)}
    grads = {"kernel": jnp.diag(jnp.array([10.0, -3, 1, 0.2])), "bias": jnp.array([5.0, -0.1])}
    optimizer, hparams = Optimizer("muon", params), {"learning_rate": 0.5, "max_grad_norm": np.inf}
    start = optimizer.start(init_optimizer("muon", params, 0.5))
    moved, _ = optimizer.finish(optimizer.step(start, optimizer.flatten(grads), hparams, True)[0])
    # Singular values become about 1, and the step's root mean square a fifth of the rate.
    np.testing.assert_allclose(moved["kernel"], np.diag([-0.2, 0.2, -0.2, -0.2]), rtol=0.35)
    assert_close(moved["bias"] / moved["bias"][1], np.array([-1.0, 1.0]), 1e-4)
