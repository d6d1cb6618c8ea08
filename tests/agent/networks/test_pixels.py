"""A CNN or IMPALA's network, with or without a memory."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import CNN, GRU, IMPALA, Config, Transformer, load_policy, make_trainer
from purejaxppo.cli.spelling import from_file, from_flags
from purejaxppo.config import as_config
from purejaxppo.config.records import differences, from_record, to_record
from purejaxppo.envs.spaces import Box, Discrete
from purejaxppo.util.platforms import tracing_for
from tests.helpers import assert_close, random_policy, recorded_updates, tiny_config

KEY = jax.random.key(0)


class Noise:
    auto_reset = False

    def __init__(self, *shape):
        self.shape = shape

    def observation_space(self, params):
        return Box(0, 255, self.shape, jnp.uint8)

    def action_space(self, params):
        return Discrete(3)

    def reset(self, key, params):
        return jax.random.bits(key, self.shape, jnp.uint8), jnp.int32(0)

    def step(self, key, time, action, params):
        return self.reset(key, params)[0], time + 1, 1.0 * action, time == 2, False, {}


def test_impala_is_the_papers_network():
    """The oracle is Flax's own convolution and pooling, on images with the batch first."""
    policy = random_policy(tiny_config(Noise(9, 6, 2), network=IMPALA(channels=(4, 3))))
    policy, layers = policy.replace(return_moments=None), policy.params["critic"]
    images = np.random.default_rng(0).integers(256, size=(5, 9, 6, 2), dtype=np.uint8)

    def convolved(x, name):
        kernel, bias = layers[name]["kernel"], layers[name]["bias"]
        weights = {"kernel": kernel.reshape(3, 3, -1, len(bias)), "bias": bias}
        return nn.Conv(len(bias), (3, 3), padding="SAME").apply({"params": weights}, x)

    x = images / 255
    for stage in ("image_0_0", "image_0_1"):
        x = nn.max_pool(convolved(x, f"{stage}_stage"), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in (f"{stage}_block_0", f"{stage}_block_1"):
            x += convolved(nn.relu(convolved(nn.relu(x), block)), f"{block}_residual")
    hidden, output = layers["hidden_0"], layers["output"]
    x = np.tanh(nn.relu(x).reshape(5, -1) @ hidden["kernel"] + hidden["bias"])
    expected = (x @ output["kernel"] + output["bias"])[:, 0]
    assert np.ptp(expected) > 0.01
    assert_close(jax.jit(policy.value)(images), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "network",
    [
        CNN(channels=(2,), memory=GRU(size=4)),
        CNN(channels=(2,), memory="lstm"),
        CNN(channels=(2,), memory=Transformer(size=4, window=3)),
        IMPALA(channels=(2,), memory=GRU(size=4)),
    ],
)
def test_learning_replays_what_the_memory_saw_and_files_keep_it(network, tmp_path):
    config = tiny_config(Noise(5, 5, 1), network=network, update_epochs=1, num_minibatches=1)
    update = recorded_updates(config, 2)[1]  # which starts in the middle of an episode
    assert abs(update.metrics["approx_kl"]) < 1e-9
    update.policy.save(tmp_path / "policy.npz")
    policy, image = load_policy(tmp_path / "policy.npz"), np.full((5, 5, 1), 200, np.uint8)
    _, carry = policy.step(255 - image, policy.initial_carry())
    assert policy.value(image, carry) != policy.value(image)
    assert policy.value(image, carry) == update.policy.value(image, carry)
    if not isinstance(network.memory, str):
        pytest.importorskip("jax2onnx")
        policy.export(tmp_path / "policy.onnx")  # which compares it with the policy


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("network", [CNN(), CNN(memory="gru"), IMPALA(channels=(2,))])
def test_a_rollout_of_pixels_is_never_floats(network, platform):
    config = tiny_config(Noise(37, 37, 3), network=network, num_steps=23, total_timesteps=92)
    trainer = make_trainer(config)
    with tracing_for(platform):
        text = jax.jit(lambda key: trainer.run(trainer.init(key), 1)).lower(KEY).as_text()
    assert "23x4x4107xui8" in text
    assert "23x4x4107xf32" not in text
    assert "92x4107xf32" not in text


def test_a_memory_is_written_in_flags_files_and_records():
    config = Config(env="Breakout-MinAtar", network=CNN(memory=GRU(size=16)))
    assert from_record(to_record(config), "a run") == config
    table = {"name": "cnn", "memory": {"name": "gru", "size": "16"}}
    assert as_config(from_file({"env": config.env, "network": table})) == config
    flags = {"env": config.env, "network": "impala", "network.memory": "LSTM"}
    assert as_config(from_flags(flags)).network == IMPALA(memory="lstm")

    earlier = to_record(config.replace(network="cnn"))
    del earlier["network.memory"]
    assert differences(earlier, config.replace(network="cnn")) == []
    assert len(differences(earlier, config)) == 1
    for memory, problem in [
        ("gur", "'gru'"),
        (GRU, r"pass GRU\(\)"),
        ({"name": "gru", "n": 1}, "size"),
    ]:
        with pytest.raises(ValueError, match=problem):
            CNN(memory=memory)
    with pytest.raises(ValueError, match="whole sequences"):
        config.replace(num_envs=12)
