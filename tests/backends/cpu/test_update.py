"""The whole update against plain JAX: parameters, Adam's state and every metric."""

import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from purejaxppo import Policy, make_train
from purejaxppo.agent.policy import forward
from purejaxppo.algorithms.ppo import PPO
from purejaxppo.backends.arrays import METRICS, Inputs, plain_update
from purejaxppo.backends.cpu.library import BACKWARD, UPDATE, instruction_sets
from purejaxppo.backends.cpu.update import fused_update
from purejaxppo.backends.moments import flat_moments, with_moments
from purejaxppo.core.sgd import init_optimizer
from purejaxppo.core.types import Batch
from purejaxppo.util.platforms import tracing_for
from tests.backends.cpu.cases import (
    KINDS,
    actions_for,
    assert_agree,
    draw_data,
    draw_params,
    fused,
    network_for,
    random_settings,
)
from tests.helpers import assert_close, assert_same_bits, keys, pick, tiny_config
from tests.probes import ACTION_SPACES, Probe, Target, box, discrete

pytestmark = pytest.mark.usefixtures("kernel_is_built")

HPARAMS = {"clip_eps": 0.2, "vf_coef": 0.7, "ent_coef": 0.3, "max_grad_norm": 2.0}
PARTLY_BOUNDED = box(np.float32([-1, -np.inf, 0]), np.float32([1, np.inf, 3]), (3,))
ACTIONS = {name: (ACTION_SPACES[name], {}) for name in ("discrete", "box")} | {
    "masked": (discrete(19), {"action_mask": box(0, 1, (19,))}),
    "multi": ((discrete(2), discrete(3)), {"action_mask": (box(0, 1, (2,)), box(0, 1, (3,)))}),
    "bounded": (box(-2, 2, (5,)), {}),
    "partly bounded": (PARTLY_BOUNDED, {}),
}


def loss_of(clip_value):
    ppo = PPO.__new__(PPO)
    ppo.config = tiny_config("CartPole-v1", clip_value=clip_value)
    return ppo.loss


def draw(seed=0, actions="discrete", spaces=None, size=20, steps=3, **settings):
    """Some samples are clipped on each side, and none is near to it."""
    rng, (action_space, masks) = np.random.default_rng(seed), ACTIONS[actions]
    network = network_for((spaces or {"x": box(0, 1, (5,))}) | masks, action_space, **settings)
    params, samples = draw_params(network, rng), size + 7
    obs, carry, ended = draw_data(network, rng, samples, 5)
    if network.recurrent:
        obs = tuple(x.reshape(5, samples, -1) for x in obs)
    policy = Policy(
        {}, None, None, actions_for(action_space, **settings), network.observations, network
    )

    @jax.jit
    def act(params):
        actor, value, *_ = forward(policy.replace(params=params), obs, carry, ended)
        action = policy.actions.sample(actor, policy.actions.noise(keys(1)[0], value.shape))
        return action, policy.actions.log_prob(actor, action), value

    action, log_prob, value = jax.device_get(act(params))
    moves = rng.choice([-0.6, -0.05, 0.05, 0.6], (2, *value.shape)).astype("f")
    advantage, error = rng.normal(size=moves.shape).astype("f")
    numbers = advantage, value + error, value + moves[1]
    batch = Batch(obs, action, log_prob + moves[0], None, *numbers, ended=ended)
    if network.recurrent:
        batch = jax.tree.map(lambda x: x.swapaxes(0, 1), batch)._replace(first_carry=carry)
    opt_state = init_optimizer(settings.get("optimizer", "adam"), params, 0.0)
    adam = flat_moments(opt_state, params)
    # With a mean square that is already large, a step is in proportion to its gradient.
    adam = adam.replace(steps=adam.steps + 9, mean_square=adam.mean_square + 1e-4)
    hparams = jax.tree.map(np.float32, HPARAMS | {"target_kl": np.inf, "learning_rate": 1e-3})
    minibatches = rng.integers(samples, size=(steps, size), dtype=np.int32)
    return Inputs(
        params, with_moments(opt_state, params, adam), minibatches, hparams, policy, batch
    )


def kernel(inputs, clip_value=True, instruction_set=None):
    policy = inputs.policy.replace(network=fused(inputs.policy.network, instruction_set))
    return fused_update(loss_of(clip_value), clip_value, inputs._replace(policy=policy))


@partial(jax.jit, static_argnums=1)
@tracing_for("cpu")
def every_way(inputs, clip_value):
    found = [kernel(inputs, clip_value, name) for name in instruction_sets()]
    return plain_update(loss_of(clip_value), inputs), found


def check_against_plain(inputs, clip_value=True):
    """Returns which steps were taken, and which skipped."""

    def changes(results):
        moved = ravel_pytree(optax.tree.sub(results.params, inputs.params))[0]
        taken = results.rows[:, -2] > 0  # the metrics of any other step are never read
        adam, before = (flat_moments(x.opt_state, x.params) for x in (results, inputs))
        squares = 1e3 * (adam.mean_square - before.mean_square)
        return (
            100 * moved,
            adam.steps,
            adam.mean,
            squares,
            results.rows[:, -2:],
            *results.rows[taken].T,
        )

    expected, found = jax.device_get(every_way(inputs, clip_value))
    for results in found:
        assert_agree(changes(results), changes(expected), 1e-4)
    return expected.rows[:, -2:].T.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNEL_TEST_SHAPES", 4))))
def test_odd_shapes(seed, kind):
    spaces, settings = random_settings(100 + seed, kind)
    sizes = {"mlp": [1100, 1, 49, 130], "gru": [7, 230, 1, 13], "cnn": [5, 50, 1, 17]}
    sizes = sizes[kind.replace("lstm", "gru")]
    actions = list(ACTIONS)[(seed + KINDS.index(kind)) % 4]
    inputs = draw(seed, actions, spaces, sizes[seed % 4], **settings)
    assert check_against_plain(inputs, clip_value=seed % 3 != 1) == [[1] * 3, [0] * 3]


@pytest.mark.parametrize(
    ("actions", "settings"),
    [
        ("partly bounded", {"squash_actions": True, "activation": "swish"}),
        ("bounded", {"squash_actions": True, "shared_trunk": True}),
        ("bounded", {"distribution": "beta"}),
        ("partly bounded", {"state_dependent_std": True, "squash_actions": True}),
        ("box", {"state_dependent_std": True, "shared_trunk": True, "network": "gru"}),
        ("box", {"optimizer": "muon", "layer_norm": True}),
        ("discrete", {"optimizer": "muon", "hidden_sizes": (130, 49, 100)}),
    ],
)
def test_other_distributions_and_muon(actions, settings):
    inputs = draw(0, actions, size=70, **settings)
    assert check_against_plain(inputs) == [[1] * 3, [0] * 3]


def test_muon_counts_only_the_steps_that_it_takes():
    inputs = draw(optimizer="muon")._replace(minibatches=np.arange(27).reshape(3, 9))
    inputs.batch.advantage[13] = np.nan
    assert check_against_plain(inputs) == [[1, 0, 1], [0, 1, 0]]
    counts = optax.tree_utils.tree_get_all_with_path(kernel(inputs).opt_state, "count")
    assert [count for _, count in counts] == [11, 11]


@pytest.mark.slow
@pytest.mark.parametrize("actions", ["discrete", "box"])
@pytest.mark.parametrize("field", ["obs", "log_prob", "advantage", "target", "value"])
def test_a_step_that_is_not_finite_is_dropped(actions, field):
    for bad in (np.nan, np.inf, -np.inf):
        inputs = draw(actions=actions)._replace(minibatches=np.arange(27).reshape(3, 9))
        jax.tree.leaves(getattr(inputs.batch, field))[0][13] = bad
        assert check_against_plain(inputs) == [[1, 0, 1], [0, 1, 0]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_clipped_samples_are_left_out_of_the_backward_pass_without_a_trace(kind):
    spaces, settings = random_settings(3, kind)
    inputs = draw(0, "box", spaces, 70, **settings | {"layer_norm": True, "hidden_sizes": (9,)})
    inputs.hparams.update(ent_coef=np.float32(0), clip_eps=np.float32(0.02))
    assert check_against_plain(inputs)[0] == [1] * 3


def test_an_infinite_input_spoils_the_step_though_its_sample_is_clipped():
    inputs = draw(actions="box")._replace(minibatches=np.full((3, 9), 13))
    inputs.hparams["ent_coef"], inputs.batch.advantage[13] = np.float32(0), 0
    inputs.batch.value[13], inputs.batch.target[13] = -30, 30
    assert not np.any(kernel(inputs).opt_state.mean)
    assert check_against_plain(inputs)[0] == [1] * 3
    inputs.batch.obs[0][13, 0] = np.inf
    assert check_against_plain(inputs)[1] == [1] * 3


def test_target_kl_stops_the_update():
    inputs = draw()._replace(minibatches=np.arange(27).reshape(3, 9))
    inputs.batch.log_prob[9:18] -= 2
    inputs.hparams["target_kl"] = np.float32(0.5)
    assert check_against_plain(inputs) == [[1, 1, 0], [0, 0, 0]]
    assert kernel(inputs).opt_state.steps == inputs.opt_state.steps + 1


@pytest.mark.parametrize(
    "change", [{"max_grad_norm": np.inf}, {"max_grad_norm": 0.01}, {"learning_rate": np.nan}]
)
def test_hyperparameters_at_their_limits(change):
    inputs = draw()._replace(minibatches=np.arange(27).reshape(3, 9))
    inputs.hparams.update(jax.tree.map(np.float32, change))
    assert check_against_plain(inputs)[0] == ["learning_rate" not in change] * 3


def test_a_small_kl_keeps_its_digits():
    inputs = draw(actions="box", steps=1)
    actor = forward(inputs.policy.replace(params=inputs.params), inputs.batch.obs).actor
    inputs.batch.log_prob[:] = inputs.policy.actions.log_prob(actor, inputs.batch.action) + 1e-3
    assert kernel(inputs).rows[0, METRICS.index("approx_kl")] == pytest.approx(5e-7, rel=0.01)


@pytest.mark.parametrize("index", [-1, 27])
def test_a_sample_outside_the_batch_is_an_error(index):
    inputs = draw()
    inputs.minibatches[2, 3] = index
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="the batch lacks"):
        jax.block_until_ready(kernel(inputs))


def test_an_agent_has_the_same_bits_alone_and_under_vmap():
    agents = [draw(seed, size=1100) for seed in range(3)]
    together = jax.jit(jax.vmap(kernel))(jax.tree.map(lambda *xs: np.stack(xs), *agents))
    for index, inputs in enumerate(agents):
        assert_close(pick(together, index), jax.jit(kernel)(inputs), 0, 0)


@pytest.mark.slow
def test_any_number_of_threads_gives_the_same_bits():
    script = """
import hashlib, jax, numpy as np
from tests.backends.cpu import test_passes, test_update
agents = jax.tree.map(lambda *xs: np.stack(xs), *(test_update.draw(x, size=3000) for x in range(3)))
passes, case = test_passes.draw(agents.policy.network, np.random.default_rng(0), 9000)
function = jax.jit(lambda agents, case: (
    jax.vmap(test_update.kernel)(agents), test_passes.value_and_gradient(passes.train, *case)))
runs = (jax.device_get(jax.tree.leaves(function(agents, case))) for _ in range(20))
print(*{hashlib.sha256(b"".join(x.tobytes() for x in run)).hexdigest() for run in runs})
"""
    outputs = [
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PJRT_NPROC": count}, timeout=300
        )
        for count in ("1", "2", "7")
    ]
    assert len(outputs[0].split()) == 1
    assert_same_bits(outputs[1:], outputs[:2])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, UPDATE),
        ({"network": "gru", "activation": "gelu", "layer_norm": True}, UPDATE),
        ({"algorithm": "ppo_penalty"}, BACKWARD),
        ({"optimizer": optax.sgd}, BACKWARD),
        ({"optimizer": "muon", "network": "lstm"}, UPDATE),
        ({"env": Target(), "squash_actions": True}, UPDATE),
        ({"env": "Pendulum-v1", "distribution": "beta"}, UPDATE),
    ],
)
def test_only_ppo_with_a_built_in_optimiser_is_taken_whole(changes, expected):
    train = make_train(tiny_config(Probe()).replace(**changes))
    with tracing_for("cpu"):
        program = str(jax.make_jaxpr(train)(keys(1)[0]))
    assert [name for name in (UPDATE, BACKWARD) if name in program] == [expected]
