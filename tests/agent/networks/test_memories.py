"""The LSTM and the transformer."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import LSTM, Config, Transformer, load_policy, make_train
from purejaxppo.agent.networks.memory import LSTMLayer, TransformerLayer
from purejaxppo.core.carries import reset_where
from tests.helpers import assert_close, assert_same_bits, keys, random_policy, tiny_config

RNG = np.random.default_rng(0)
STEPS, EPISODES = 9, 3
X = RNG.normal(size=(STEPS, EPISODES, 5)).astype("f")
NEVER = np.zeros((STEPS, EPISODES), bool)


def with_random_weights(module):
    carry = jnp.zeros((EPISODES, *module.carry_shape))
    shapes = jax.eval_shape(module.init, jax.random.key(0), X[0].T, carry, None)
    weights = jax.tree.map(lambda x: RNG.normal(size=x.shape).astype("f") / 2, shapes)

    @jax.jit
    def apply(x, carry=carry, ended=None):
        outputs, carry = module.apply(weights, x.reshape(-1, 5).T, carry, ended)
        return outputs.T.reshape(*x.shape[:-1], -1), carry

    return apply, weights["params"], carry


@pytest.mark.parametrize(
    "module", [LSTMLayer(4), TransformerLayer(Transformer(size=6, window=4, heads=2, layers=2))]
)
def test_a_sequence_gives_what_its_steps_do_across_ends_and_rollouts(module):
    apply, _, carry = with_random_weights(module)
    ended, stepped = NEVER.copy(), []
    ended[[1, 2, 5, 8], [0, 0, 1, 1]] = True
    for x, ends in zip(X, ended, strict=True):
        output, carry = apply(x, carry)
        stepped.append(output)
        carry = reset_where(ends, carry, 0.0)
    first, between = apply(X[:7], ended=ended[:7])
    second, last = apply(X[7:], between, ended[7:])
    assert_close((jnp.concatenate([first, second]), last), (np.array(stepped), carry), atol=1e-5)


def test_the_lstm_is_flaxs_with_a_forget_bias_of_one():
    apply, weights, _ = with_random_weights(LSTMLayer(4))
    layers = {}
    for index, gate in enumerate("ifgo"):
        part = {name: x[..., 4 * index : 4 * index + 4] for name, x in weights.items()}
        layers[f"i{gate}"] = {"kernel": part["kernel"]}
        layers[f"h{gate}"] = {
            "kernel": part["recurrent_kernel"],
            "bias": part["bias"] + (gate == "f"),
        }
    expected = nn.RNN(nn.LSTMCell(4), time_major=True).apply({"params": {"cell": layers}}, X)
    assert_close(apply(X, ended=NEVER)[0], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "reach"), [(1, 2), (2, 4)])
def test_the_transformer_sees_just_its_window_and_the_order_in_it(layers, reach):
    settings = Transformer(size=6, window=3, heads=2, layers=layers)
    apply, *_ = with_random_weights(TransformerLayer(settings))
    slopes = jax.grad(lambda x: apply(x, ended=NEVER)[0][6, 0, 0])(X)
    assert np.argwhere(np.any(slopes, -1)).tolist() == [[t, 0] for t in range(6 - reach, 7)]
    swapped = X[[0, 1, 2, 3, 5, 4, 6, 7, 8]]
    assert not np.allclose(
        apply(swapped, ended=NEVER)[0][6], apply(X, ended=NEVER)[0][6], atol=1e-3
    )


@pytest.mark.parametrize("network", [LSTM(size=4), Transformer(size=4, window=3, heads=2)])
def test_a_policy_keeps_it_in_a_file(network, tmp_path):
    policy = random_policy(tiny_config("Pendulum-v1", network=network))
    policy.save(tmp_path / "a.npz")
    assert_same_bits(load_policy(tmp_path / "a.npz"), policy)


@pytest.mark.parametrize(("network", "expected"), [("mlp", 0), ("lstm", 1), ("transformer", 1)])
@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_it_recalls_a_cue_that_the_mlp_can_only_guess(network, expected):
    config = Config(
        env="MemoryChain-bsuite",
        network=network,
        hidden_sizes=(32,),
        **{"total_timesteps": 30_000, "num_steps": 24, "num_minibatches": 2},
        **{"learning_rate": 0.003, "eval_every": 1000, "eval_episodes": 512},
    )
    returns = jax.jit(jax.vmap(make_train(config)))(keys(2)).metrics["eval_return"][:, -1]
    assert_close(returns, np.full(2, expected), atol=0.2)
