"""The accelerator's variant of the program, run on whatever device there is."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from purejaxppo import make_sharded_trainer, make_train, make_trainer
from purejaxppo.util.platforms import (
    compiler_options,
    for_each_platform,
    full_precision,
    on_accelerator,
    tracing_for,
)
from tests.envs.test_resets import Clock
from tests.helpers import assert_close, assert_programs_agree, keys, random_policy, tiny_config
from tests.probes import Probe
from tests.test_contract import CASES

TWINS = {"hidden_sizes": (12, 10)}  # actor and critic alike, and not thin
EQUIVALENT = {
    **{name: CASES[name] for name in ("cnn", "gru", "linen-lstm", "trpo", "a3c", "q_learning")},
    "gymnax": ("CartPole-v1", {"env_params": {"max_steps_in_episode": 5}, **TWINS}),
    "continuous": ("Pendulum-v1", {"layer_norm": True, "num_steps": 18, **TWINS}),
    "minatar": ("Breakout-MinAtar", {"network": "cnn", "hidden_sizes": (160,)}),
    "twin-grus": (Clock(), {"network": "gru", **TWINS}),
}


def in_both_variants(function, *arguments):
    return [jax.jit(tracing_for(platform)(function))(*arguments) for platform in ("gpu", "cpu")]


@pytest.mark.parametrize("name", EQUIVALENT)
@pytest.mark.slow
def test_both_variants_compute_the_same_updates(name):
    env, settings = EQUIVALENT[name]
    trainer = make_trainer(tiny_config(env, kernel="xla", **settings))
    start = jax.jit(jax.vmap(trainer.init))(keys(2))
    found, expected = in_both_variants(jax.vmap(partial(trainer.run, num_updates=2)), start)
    assert_close(found, expected, *((2e-2, 1e-3) if name == "trpo" else (1e-3, 1e-5)))


@pytest.mark.devices(2)
@pytest.mark.slow
def test_both_variants_agree_on_several_devices():
    config = tiny_config(Clock(), kernel="xla", total_timesteps=64, **TWINS)
    trainer = make_sharded_trainer(config, devices=2, devices_per_agent=2)
    assert_close(*in_both_variants(trainer.train, keys(1)), 1e-3, 1e-5)


@pytest.mark.slow
def test_both_variants_have_the_same_meta_gradient():
    train = make_train(tiny_config(Probe(), kernel="xla", env_params={"terminates": False}))

    def last_loss(rate):
        return train(jax.random.key(0), {"learning_rate": rate}).metrics["value_loss"][-1]

    found, expected = in_both_variants(jax.grad(last_loss), 0.01)
    assert abs(expected) > 0.01
    assert_close(found, expected, 1e-3)


@pytest.mark.every_python
@pytest.mark.slow
@pytest.mark.default_compiler
def test_chunks_give_the_bits_of_one_call():
    config = tiny_config("Pendulum-v1", total_timesteps=64, kernel="xla", **TWINS)
    trainer = make_trainer(config)
    with tracing_for("gpu"):
        run = jax.jit(jax.vmap(lambda state: trainer.run(state, 1).state))
        chunked = run(run(jax.jit(jax.vmap(trainer.init))(keys(2))))
        assert_programs_agree(jax.jit(jax.vmap(make_train(config)))(keys(2)).state, chunked)


def test_lowering_keeps_one_variant():
    def function(x):
        return jnp.sin(x) if on_accelerator() else jnp.cos(x)

    traced = jax.jit(jax.vmap(partial(for_each_platform, function))).trace(jnp.ones(2))
    for platform in ("cpu", "cuda", "rocm", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("stablehlo.cosine" in text) == ("stablehlo.sine" not in text) == (platform == "cpu")


@pytest.mark.every_python
def test_a_jitted_function_is_not_reused_for_another_platform():
    variant = jax.jit(lambda: on_accelerator())
    with tracing_for("gpu"):
        assert variant()
    with tracing_for("cpu"):
        assert not variant()


def test_both_variants_share_the_trace_of_an_environment():
    traces = []

    @jax.jit
    def simulate(x):
        traces.append(x)
        return x + 1

    jax.jit(partial(for_each_platform, full_precision()(simulate))).trace(1.0)
    assert len(traces) == 1


def test_a_policy_and_an_evaluation_get_each_platforms_variant():
    """Only the CPU's layers copy a matrix to transpose it, behind a barrier on a float vector."""
    config = tiny_config(Probe(), kernel="xla")
    trainer, key = make_trainer(config), jax.random.key(0)
    for traced in (
        jax.jit(random_policy(config).act).trace(np.ones((2, 3), "f")),
        jax.jit(trainer.evaluate).trace(jax.eval_shape(trainer.init, key), key),
    ):
        for platform in ("cpu", "cuda"):
            text = traced.lower(lowering_platforms=(platform,)).as_text()
            assert bool(re.search(r"optimization_barrier.*xf32>", text)) == (platform == "cpu")


@pytest.mark.slow
def test_an_environment_that_calls_the_host_is_called_once_for_each_step():
    seen = []

    class Logging(Clock):
        def step(self, key, state, action, params):
            io_callback(lambda time: seen.append(time), None, state[0])
            return super().step(key, state, action, params)

    train = make_train(tiny_config(Logging(), total_timesteps=32, kernel="xla"))
    in_both_variants(jax.vmap(train), keys(2))
    jax.jit(jax.vmap(train))(keys(2))
    jax.effects_barrier()
    assert len(seen) == 3 * 2 * 32
    assert set(np.ravel(seen)) == {0, 1, 2}


def test_only_a_gpu_gets_cuda_graphs_and_the_users_flags_win(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    options = compiler_options("gpu")
    assert "WHILE" in options["xla_gpu_enable_command_buffer"].split(",")
    assert jax.jit(jnp.negative, compiler_options=options)(1) == -1  # XLA refuses unknown names
    assert compiler_options("cpu") == compiler_options("tpu") == {}
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=")
    assert compiler_options("gpu") == {}
