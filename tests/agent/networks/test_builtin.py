import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import CNN, load_policy, make_trainer
from purejaxppo.agent.networks.builtin import ActorCritic, make_network
from purejaxppo.agent.networks.tower import Layers
from purejaxppo.config.fields import ACTIVATIONS
from purejaxppo.envs.spaces import read_observations
from purejaxppo.util.platforms import tracing_for
from tests.helpers import assert_close, random_policy, tiny_config
from tests.probes import Everything, Probe, Target, box


def mlp(inputs, hidden, activation, shared, outputs, continuous=False):
    observations = read_observations(box(0, 1, (inputs,)))
    return ActorCritic(observations, Layers(hidden, activation), shared, outputs, continuous)


def textbook_mlp(params, x, activation):
    def hidden(layers, x):
        for name in sorted(name for name in layers if name.startswith("hidden")):
            x = getattr(jax.nn, activation)(x @ layers[name]["kernel"] + layers[name]["bias"])
        return x

    def head(layers):
        features = hidden(layers, hidden(params["shared"], x))
        return features @ layers["output"]["kernel"] + layers["output"]["bias"]

    return head(params["actor"]), head(params["critic"])[:, 0]


def random_params(network, x, rng):
    shapes = jax.eval_shape(network.init, jax.random.key(0), (x,))
    return jax.tree.map(lambda leaf: 0.3 * rng.normal(size=leaf.shape).astype("f"), shapes)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(ACTIVATIONS)))
def test_values_and_derivatives_match_a_textbook_mlp(seed):
    rng, activation = np.random.default_rng(seed), ACTIVATIONS[seed]
    inputs, outputs, *hidden = map(int, rng.integers(1, 20, size=2 + seed % 4))
    network = mlp(inputs, tuple(hidden), activation, bool(seed % 2), outputs)
    x = rng.normal(size=(5, inputs)).astype("f")
    params, direction = random_params(network, x, rng), random_params(network, x, rng)

    def ours(params):
        actor, value, *_ = network.apply(params, (x,), ())
        return actor.location, value

    def derivatives(apply):
        gradient = jax.grad(lambda params: sum(jnp.sin(out).sum() for out in apply(params)))
        return jax.jit(lambda: (apply(params), jax.jvp(gradient, [params], [direction])))()

    expected = derivatives(lambda params: textbook_mlp(params, x, activation))
    assert_close(derivatives(ours), expected, atol=1e-4)


def test_weights_start_orthogonal_with_the_usual_gains():
    network = mlp(5, (16, 16), "tanh", False, 3, continuous=True)
    params = jax.jit(network.init)(jax.random.key(0), (jnp.zeros((1, 5)),))
    assert params["shared"] == {}
    np.testing.assert_array_equal(params["actor"].pop("log_std"), np.zeros(3))
    for part, output_gain in (("actor", 0.01), ("critic", 1)):
        for name, layer in params[part].items():
            gain = output_gain if name == "output" else np.sqrt(2)
            np.testing.assert_allclose(np.linalg.svdvals(layer["kernel"]), gain, 1e-5)
            assert not layer["bias"].any()
    assert not np.allclose(*(params[part]["hidden_1"]["kernel"] for part in ("actor", "critic")))


def seeing(shape, high, dtype):
    methods = {
        "observation_space": lambda *_: box(0, high, shape),
        "observe": lambda *_: jnp.zeros(shape, dtype),
    }
    return type("Camera", (Probe,), methods)()


def start_of(config):
    return jax.eval_shape(make_trainer(config).init, jax.random.key(0))


@pytest.mark.slow
def test_the_cnn_with_layer_norm_matches_flaxs_layers():
    cnn = CNN(channels=(3, 4), kernel_sizes=(3, 2), strides=(2, 1))
    config = tiny_config(
        seeing((9, 8, 2), 255, "uint8"), network=cnn, layer_norm=True, normalize_reward=False
    )
    rng, trainer, state = np.random.default_rng(0), make_trainer(config), start_of(config)
    params = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), state.params)
    images, layers = rng.integers(256, size=(6, 9, 8, 2), dtype=np.uint8), params["critic"]

    def activate(x, name):
        return nn.tanh(nn.LayerNorm().apply({"params": layers[f"{name}_norm"]}, x))

    x = images / 255
    for index, (channels, size, stride) in enumerate(cnn.layers()):
        layer = dict(layers[f"image_0_{index}"])
        layer["kernel"] = layer["kernel"].reshape(size, size, -1, channels)
        x = nn.Conv(channels, (size, size), stride, "VALID").apply({"params": layer}, x)
        x = activate(x, f"image_0_{index}")
    x = activate(nn.Dense(8).apply({"params": layers["hidden_0"]}, x.reshape(6, -1)), "hidden_0")
    expected = nn.Dense(1).apply({"params": layers["output"]}, x)[:, 0]
    policy = trainer.policy(state.replace(params=params))
    assert_close(jax.jit(policy.value)(images), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "kernels"),
    [
        ((10, 10, 4), [(36, 16)]),
        ((35, 99), [(9, 16)]),
        ((36, 36, 3), [(192, 32), (512, 64), (576, 64)]),
    ],
)
def test_the_default_convolutions_suit_the_image(shape, kernels):
    layers = start_of(tiny_config(seeing(shape, 1, bool), network="cnn")).params["actor"]
    assert [layers[name]["kernel"].shape for name in layers if "image" in name] == kernels


def test_a_cnn_needs_an_image_that_its_kernels_fit():
    with pytest.raises(ValueError, match=r"needs an image.*obs has shape \(3,\)"):
        make_trainer(tiny_config(Probe(), network="cnn"))
    with pytest.raises(ValueError, match=r"at least 5 by 5.*\['pixels'\] has shape \(4, 5, 2\)"):
        make_trainer(tiny_config(Everything("box"), network=CNN(channels=(2, 2))))


@pytest.mark.parametrize("shape", [(4, 84, 84), (4, 32, 64), (3, 64, 32), (12, 20, 20), (19, 8, 8)])
def test_what_may_be_channels_first_is_refused_until_its_shape_is_confirmed(shape):
    config = tiny_config(seeing(shape, 1, bool), network=CNN(channels=(2,)))
    with pytest.raises(ValueError, match=r"channels first.*moveaxis.*image_shape="):
        make_trainer(config)
    policy = random_policy(config.replace(network=CNN(channels=(2,), image_shape=shape)))
    assert policy.params["actor"]["image_0_0"]["kernel"].shape == (9 * shape[2], 2)


@pytest.mark.parametrize("shape", [(6, 7, 2), (8, 8, 119), (5, 9, 26), (32, 64, 4), (16, 3, 3)])
def test_boards_and_frames_with_their_channels_last_are_taken_as_they_are(shape):
    policy = random_policy(tiny_config(seeing(shape, 1, bool), network=CNN(channels=(2,))))
    assert policy.params["actor"]["image_0_0"]["kernel"].shape == (9 * shape[2], 2)


def test_each_integer_is_scaled_by_its_own_bound():
    (field,) = read_observations(box(np.array([-8, 0, 0]), np.array([4, 1000, 2**31]), (3,))).fields
    assert_close(field.features(jnp.array([[4, 10, 7]])), np.array([[0.5, 0.01, 7]]))


def test_the_initial_deviation_can_be_swept():
    init = jax.vmap(make_trainer(tiny_config(Target())).init, (None, 0))
    swept = jax.jit(init)(jax.random.key(0), {"initial_std": jnp.array([0.1, 2.0])})
    assert_close(np.exp(swept.params["actor"]["log_std"]), np.repeat([[0.1], [2.0]], 4, axis=1))


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_the_critic_can_have_layers_of_its_own(shared, tmp_path):
    config = tiny_config("Pendulum-v1", critic_hidden_sizes=(5, 6), shared_trunk=shared)
    policy, x = random_policy(config), np.random.default_rng(0).normal(size=(4, 3)).astype("f")
    shapes = {name: layer["kernel"].shape for name, layer in policy.params["critic"].items()}
    assert shapes == {"hidden_0": (8 if shared else 3, 5), "hidden_1": (5, 6), "output": (6, 1)}
    assert policy.params["actor"]["output"]["kernel"].shape == (8, 1)
    for platform in ("cpu", "cuda"):
        with tracing_for(platform):
            actor, value, *_ = policy.network.apply(policy.params, (x,), ())
        assert_close((actor.location, value), textbook_mlp(policy.params, x, "tanh"))
    policy.save(tmp_path / "policy.npz")
    assert_close(load_policy(tmp_path / "policy.npz").value(x), policy.value(x))


def test_a_flat_image_gives_what_the_image_and_the_rest_give_apart(tmp_path):
    config = tiny_config(seeing((29,), 1, "float32"), normalize_reward=False)
    flat = random_policy(config.replace(network=CNN(channels=(3,), image_shape=(3, 4, 2))))
    spaces = read_observations({"a": box(0, 1, (3, 4, 2)), "b": box(0, 1, (5,))})
    apart = make_network(config, spaces, flat.actions, CNN(channels=(3,)))
    x = np.random.default_rng(0).normal(size=(6, 29)).astype("f")
    flat.save(tmp_path / "policy.npz")
    expected = apart.apply(flat.params, (x[:, :24], x[:, 24:]), ()).value
    assert_close(load_policy(tmp_path / "policy.npz").value(x), expected)


@pytest.mark.parametrize(
    ("shape", "image", "message"),
    [
        ((23,), (3, 4, 2), r"with 24 numbers or more, but obs has shape \(23,\)"),
        ((3, 4, 2), (3, 4, 2), "needs flat observations"),
        ((24,), (2, 6, 2), "at least 3 by 3"),
        ((24,), (4, 6), "a height, a width and channels"),
    ],
)
def test_a_flat_image_must_fit(shape, image, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(tiny_config(seeing(shape, 1, "float32"), network=CNN(image_shape=image)))
