"""A parameter tree means the same on both paths, and both learn alike."""

import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import make_train, make_trainer
from purejaxppo.backends.cpu.library import UPDATE
from tests.backends.cpu.cases import draw_data, draw_params, fused, network_for
from tests.backends.cpu.test_passes import draw
from tests.helpers import assert_close, assert_same_bits, keys, tiny_config
from tests.probes import Probe, box

pytestmark = pytest.mark.usefixtures("kernel_is_built")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"actions": box(0, 1, (3,)), "shared_trunk": True},
        {"hidden_sizes": (5,) * 11},  # hidden_10 sorts early
        {"network": "gru"},
        {"network": "gru", "shared_trunk": True, "algorithm": "reinforce"},  # it has no critic
    ],
)
@pytest.mark.every_python
def test_values_and_gradients_match_the_plain_network(settings):
    rng, plain = np.random.default_rng(0), network_for(**settings)
    params, data, step = draw_params(plain, rng), *(draw_data(plain, rng, 9, n) for n in (3, 1))

    def results(network, params):
        def loss(params):
            return sum(jnp.sin(out).mean() for out in jax.tree.leaves(network.apply(params, *data)))

        frozen = network.freeze(params)(step.inputs, step.carry)
        return network.apply(params, *data), frozen, jax.grad(loss)(params)

    got, expected = (jax.jit(partial(results, x))(params) for x in (fused(plain), plain))
    assert_close(got, expected, atol=1e-5)


def test_transposed_weights_are_refused():
    plain, rng = network_for(3, hidden_sizes=(8,)), np.random.default_rng(0)
    params = jax.tree.map(np.transpose, draw_params(plain, rng))
    with pytest.raises(ValueError, match=r"hidden_0 has a kernel of shape \(8, 3\)"):
        fused(plain).apply(params, *draw_data(plain, rng, 1))


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"network": "gru", "normalize_obs": True}])
def test_the_learning_curves_are_the_same(changes):
    config = tiny_config("CartPole-v1", num_steps=64, total_timesteps=2560, hidden_sizes=(64, 64))
    config = config.replace(**changes)
    plain, ours = (
        jax.jit(jax.vmap(make_train(config.replace(kernel=kernel))))(keys(3))
        for kernel in ("xla", "fused")
    )
    assert_close(ours.state.params, plain.state.params, rtol=1e-2, atol=1e-4)
    assert_close(ours.metrics, plain.metrics, rtol=1e-2, atol=1e-4)


def test_a_policy_from_one_path_starts_a_run_on_the_other():
    ours, plain = (make_trainer(tiny_config(Probe(), kernel=k)) for k in ("fused", "xla"))
    policy = ours.policy(jax.jit(ours.init)(keys(2)[0]))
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
    passes, (params, x, _) = draw(network_for(), np.random.default_rng(0), batch=10)

    def gradient(function):
        def loss(params, x):
            return jax.lax.psum(jax.numpy.sin(function(params, x)[0]).sum(), "seeds")

        specs = (jax.P(), jax.P("seeds"))
        sharded = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=specs, out_specs=jax.P())
        return jax.jit(sharded)(params, x)

    assert_close(gradient(passes.train), gradient(passes.reference), 1e-3, 1e-4)


@pytest.mark.slow
def test_an_export_and_a_program_that_jit_shares_out_are_plain_jax():
    train = jax.jit(jax.vmap(make_train(tiny_config(Probe(), network="gru", kernel="fused"))))
    mesh = jax.make_mesh((2,), ("seeds",), (jax.sharding.AxisType.Auto,))
    spread = jax.device_put(keys(2), jax.NamedSharding(mesh, jax.P("seeds")))
    assert UPDATE in train.lower(keys(2)).as_text()
    assert "purejaxppo_" not in train.lower(spread).as_text()
    exported = jax.export.export(jax.jit(lambda keys: train(keys).metrics))(keys(2))
    assert_close(exported.call(keys(2)), train(keys(2)).metrics, 1e-3, 1e-5)


@pytest.mark.slow
def test_devices_that_occupy_every_thread_do_not_hang():
    """No helper can start, so after a thousand calls the pool's queue is full."""
    script = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
from purejaxppo import Config, make_sharded_trainer
from tests.probes import Probe
trainer = make_sharded_trainer(Config(env=Probe(), network="gru", total_timesteps=16384))
print(jax.jit(trainer.train)(jax.random.split(jax.random.key(0), 4)).state.update_index.min() > 0)
"""
    variables = os.environ | {"PJRT_NPROC": "2"}
    output = subprocess.check_output([sys.executable, "-c", script], env=variables, timeout=300)
    assert output.strip() == b"True"
