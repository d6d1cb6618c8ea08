"""The program that `train` lowers to. Nothing here is run."""

import re

import jax
import pytest

from purejaxppo import Config, make_train
from tests.helpers import keys, tiny_config
from tests.lowered import host_waits
from tests.test_contract import CASES


def traced(env="CartPole-v1", **settings):
    config = Config(env=env, num_envs=4, num_steps=128, num_minibatches=4, **settings)
    return jax.jit(jax.vmap(make_train(config))).trace(keys(2))


def custom_calls(program, platform):
    text = program.lower(lowering_platforms=(platform,)).as_text()
    assert not re.search(r"stablehlo\.(send|recv|infeed|outfeed)", text)
    return set(re.findall(r"custom_call @\"?([\w.$]+)", text))


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.slow
def test_accelerators_get_no_callback_and_no_cpu_call(env):
    program = traced(env, normalize_obs=True, normalize_reward=True, target_kl=0.02)
    # Each platform's own QR, for the initial weights, is the only call.
    assert custom_calls(program, "cuda") == {"cusolver_geqrf_ffi", "cusolver_orgqr_ffi"}
    assert custom_calls(program, "tpu") == {"Qr", "ProductOfElementaryHouseholderReflectors"}


@pytest.mark.parametrize(("env", "network"), [("Catch-bsuite", "cnn"), ("CartPole-v1", "gru")])
@pytest.mark.slow
def test_the_other_networks_lower_for_a_gpu(env, network):
    program = traced(env, network=network, layer_norm=True)
    assert custom_calls(program, "cuda") == {"cusolver_geqrf_ffi", "cusolver_orgqr_ffi"}


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Breakout-MinAtar"])
@pytest.mark.slow
def test_only_a_cpu_gets_loops_whose_length_depends_on_data(env, kernel):
    program = traced(env, normalize_obs=True, target_kl=0.02, kernel=kernel)
    assert host_waits(program, "cuda") == host_waits(program, "tpu") == []
    assert host_waits(program, "cpu")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_no_algorithm_or_network_makes_the_host_wait_for_a_gpu(name):
    env, settings = CASES[name]
    train = make_train(tiny_config(env, **settings))
    assert not host_waits(jax.jit(train).trace(jax.random.key(0)))


@pytest.mark.parametrize(
    "env",
    [
        "jumanji/Snake-v1",
        "navix/Navix-DoorKey-5x5-v0",
        "brax/inverted_pendulum",
        "playground/CartpoleBalance",
        "craftax/Craftax-Classic-Symbolic-v1",
        "craftax/Craftax-Symbolic-v1",
    ],
)
@pytest.mark.filterwarnings("ignore:Brax System")
@pytest.mark.slow
def test_no_suites_resets_make_the_host_wait_for_a_gpu(env):
    assert not host_waits(traced(env))


@pytest.mark.slow
def test_the_program_does_not_grow_with_the_budget():
    small, large = (traced(total_timesteps=budget).lower().as_text() for budget in (1e5, 1e10))
    assert large.count("\n") == small.count("\n")
    assert len(large) < 1.01 * len(small)  # only the digits of some shapes


def test_results_take_under_a_megabyte_a_seed():
    leaves = jax.tree.leaves(traced(total_timesteps=500_000).out_info)
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) / 2 < 1e6
