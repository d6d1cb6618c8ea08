"""Exported files against the policy itself, on raw observations that the exporter never saw."""

import jax
import numpy as np
import onnx
import onnxruntime
import pytest

from purejaxppo.agent.exporting import as_bytes, to_onnx
from tests.helpers import assert_close, keys, random_policy, tiny_config
from tests.test_contract import CASES

pytestmark = pytest.mark.usefixtures("default_precision")


@pytest.fixture(scope="module", params=["mlp", "cnn", "gru", "linen-lstm"])
def case(request):
    """A policy, observations for the exporter, three more steps of them, and the right actions."""
    env, settings = CASES[request.param]
    policy = random_policy(tiny_config(env, **settings))
    observe = jax.jit(jax.vmap(lambda key: env.observe(key)[0]))
    sample, *steps = (observe(keys(9, seed)) for seed in range(4))
    step, carry, actions = jax.jit(policy.step), policy.initial_carry(), []
    for obs in steps:
        obs.pop("privileged", None)
        action, carry = step(obs, carry)
        actions.append(action)
    return (
        policy,
        policy.observations.flatten(jax.tree.map(lambda x: x[:4], sample)),
        steps,
        actions,
    )


@pytest.mark.slow
def test_stablehlo(case):
    policy, sample, steps, actions = case
    exported = jax.export.deserialize(as_bytes(policy, "stablehlo", sample))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    products = [line for line in exported.mlir_module().splitlines() if ".dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
    carry = np.zeros((9, exported.in_avals[-1].shape[1]), "f") if policy.network.recurrent else None
    for obs, expected in zip(steps, actions, strict=True):
        action, carry = (exported.call(obs), None) if carry is None else exported.call(obs, carry)
        assert_close(action, expected, 0, 1e-5)


@pytest.mark.slow
def test_onnx_is_checked_against_true_float32():
    def step(obs):
        """A GPU's rounding, in the branch that is run but not converted."""
        error = 0 if jax.config.jax_default_matmul_precision == "highest" else 1e-3
        return jax.lax.platform_dependent(tpu=lambda: 2 * obs, default=lambda: 2 * obs + error)

    model = to_onnx(step, {"obs": np.ones((3, 1), "f")})
    assert onnx.load_from_string(model).ir_version == 8  # the first to have opset 18
    session = onnxruntime.InferenceSession(model)
    assert session.run(None, {"obs": np.ones((1, 1), "f")}) == [2]


@pytest.mark.slow
def test_onnx(case, capfd):
    policy, sample, steps, actions = case
    session = onnxruntime.InferenceSession(as_bytes(policy, "onnx", sample))
    assert "W:onnxruntime" not in capfd.readouterr().err
    names = [entry.name for entry in session.get_inputs()]
    assert "obs.sensors.pixels" in names
    carry = [np.zeros((9, x.shape[1]), "f") for x in session.get_inputs() if x.name == "carry"]
    for obs, expected in zip(steps, actions, strict=True):
        arrays = [*map(np.asarray, jax.tree.leaves(obs)), *carry]
        outputs = session.run(None, dict(zip(names, arrays, strict=True)))
        parts = jax.tree.leaves(expected)
        assert_close(outputs[: len(parts)], parts, 0, 1e-5)
        carry = outputs[len(parts) :]
