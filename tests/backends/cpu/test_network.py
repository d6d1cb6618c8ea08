"""A parameter tree means the same on both paths, and both learn alike."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import make_train, make_trainer
from purejaxppo.backends.cpu.backend import CPUBackend
from purejaxppo.backends.cpu.library import instruction_sets
from tests.agent.networks.test_builtin import mlp, random_params
from tests.backends.cpu.test_mlp import draw, kernel_for
from tests.helpers import assert_close, assert_same_bits, keys, tiny_config
from tests.probes import Probe

pytestmark = pytest.mark.usefixtures("kernel_is_built")


@pytest.mark.parametrize(
    ("plain", "dtype"),
    [
        (mlp(40, (64, 64), "tanh", False, 2, continuous=False), "float32"),
        (mlp(40, (9, 33), "relu", True, 3, continuous=True), "uint8"),
        (mlp(40, (), "tanh", True, 4, continuous=True), "bool"),
        (mlp(40, (5,) * 11, "tanh", False, 1, continuous=True), "float32"),  # hidden_10 sorts early
    ],
)
@pytest.mark.every_python
def test_values_and_gradients_match_the_plain_network(plain, dtype):
    rng = np.random.default_rng(0)
    x = rng.poisson(0.3, size=(50, 40)).astype(dtype)
    params, x = random_params(plain, x, rng), (x,)

    def results(network, params):
        def loss(params):
            return sum(jnp.sin(out).mean() for out in jax.tree.leaves(network.apply(params, x, ())))

        return network.apply(params, x, ()), network.freeze(params)(x, ()), jax.grad(loss)(params)

    fused = CPUBackend("adam", instruction_sets()[0]).network(plain)
    got, expected = (jax.jit(partial(results, network))(params) for network in (fused, plain))
    assert_close(got, expected, atol=1e-5)


def test_transposed_weights_are_refused():
    plain, x = mlp(3, (8,), "tanh", False, 2), np.zeros((1, 3), "f")
    params = jax.tree.map(np.transpose, random_params(plain, x, np.random.default_rng(0)))
    with pytest.raises(ValueError, match=r"hidden_0 has a kernel of shape \(8, 3\)"):
        CPUBackend("adam", instruction_sets()[0]).network(plain).apply(params, (x,), ())


@pytest.mark.slow
def test_the_learning_curves_are_the_same():
    config = tiny_config("CartPole-v1", num_steps=64, total_timesteps=2560, hidden_sizes=(64, 64))
    plain, fused = (
        jax.jit(jax.vmap(make_train(config.replace(kernel=kernel))))(keys(3))
        for kernel in ("xla", "fused")
    )
    assert_close(fused.state.params, plain.state.params, rtol=1e-2, atol=1e-4)
    assert_close(fused.metrics, plain.metrics, rtol=1e-2, atol=1e-4)


def test_a_policy_from_one_path_starts_a_run_on_the_other():
    fused, plain = (make_trainer(tiny_config(Probe(), kernel=k)) for k in ("fused", "xla"))
    policy = fused.policy(jax.jit(fused.init)(keys(2)[0]))
    assert_same_bits(plain.policy(jax.jit(plain.init)(keys(2)[1], policy=policy)), policy)


@pytest.mark.slow
def test_it_trains_under_a_users_own_shard_map():
    trainer = make_trainer(tiny_config("CartPole-v1", kernel="fused"))

    @jax.vmap
    def train(key):
        state, metrics = trainer.run(trainer.init(key), 3)
        return metrics, trainer.evaluate(state, key, 2)

    mesh = jax.make_mesh((2,), ("seeds",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(train, mesh=mesh, in_specs=jax.P("seeds"), out_specs=jax.P("seeds"))
    assert_close(jax.jit(sharded)(keys(4)), jax.jit(train)(keys(4)), 1e-3, 1e-5)


def test_parameters_that_devices_share_get_the_sum_of_their_gradients():
    mesh = jax.make_mesh((2,), ("seeds",), (jax.sharding.AxisType.Auto,))
    kernel = kernel_for()
    params, x, _ = draw(kernel, np.random.default_rng(0), batch=10)

    def gradient(function):
        def loss(params, x):
            return jax.lax.psum(jax.numpy.sin(function(params, x)).sum(), "seeds")

        specs = (jax.P(), jax.P("seeds"))
        sharded = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=specs, out_specs=jax.P())
        return jax.jit(sharded)(params, x)

    assert_close(gradient(kernel.train), gradient(kernel.reference), 1e-3, 1e-4)
