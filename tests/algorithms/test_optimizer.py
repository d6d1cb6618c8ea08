import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from purejaxppo import make_train, make_trainer
from purejaxppo.algorithms.optimizer import Learner, Optimizer
from tests.helpers import assert_close, assert_same_bits, keys, pick, tiny_config
from tests.probes import Probe


def one_step(choice, grads, **hparams):
    optimizer = Optimizer(choice, {"weights": jnp.zeros(2)})
    learner = Learner(optimizer.flat_params, optimizer.init(hparams["learning_rate"]))
    return optimizer.step(learner, jnp.array(grads), hparams, jnp.array(True))


@pytest.mark.parametrize(("limit", "moved"), [(1, [-0.06, -0.08]), (np.inf, [-0.3, -0.4])])
def test_the_users_optimiser_comes_after_clipping(limit, moved):
    learner, norm, _ = one_step(optax.sgd, [3.0, 4.0], learning_rate=0.1, max_grad_norm=limit)
    assert_close(learner.flat_params, np.array(moved))
    assert norm == 5


def test_a_zero_gradient_is_finite():
    learner, _, finite = one_step("adam", [0.0, 0.0], learning_rate=0.1, max_grad_norm=0.5)
    assert finite
    assert not learner.flat_params.any()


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
