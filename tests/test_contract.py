"""What every algorithm and network promises with every space. Each is in at least one case."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import A3C, CNN, GRU, LSTM, Transformer, make_train, make_trainer
from purejaxppo.agent.policy import forward
from purejaxppo.core.carries import repeated
from tests import modules
from tests.algorithms.test_policy_gradients import Clipped
from tests.helpers import (
    all_finite,
    assert_close,
    assert_programs_agree,
    keys,
    pick,
    recording_trainer,
    tiny_config,
)
from tests.probes import Everything

pytestmark = pytest.mark.default_compiler

INPUTS = 58  # with a mask
CASES = {
    "mlp": (Everything("multi-masked", secret="open"), {}),  # on the fused kernel, if there is one
    "mlp-shared": (Everything("multi"), {"shared_trunk": True, "layer_norm": True}),
    "cnn": (Everything("box"), {"network": CNN(channels=(2,)), "squash_actions": True}),
    "gru": (Everything("masked"), {"network": GRU(size=4), "normalize_obs": True}),
    "lstm": (Everything("box"), {"network": LSTM(size=4), "distribution": "beta"}),
    "transformer": (
        Everything("masked"),
        {"network": Transformer(size=4, window=2, heads=2, layers=2), "shared_trunk": True},
    ),
    "state_dependent_std": (Everything("box"), {"state_dependent_std": True}),
    "linen": (Everything("discrete"), {"network": modules.Linen(5), "normalize_obs": True}),
    "linen-lstm": (Everything("box", secret="open"), {"network": modules.LinenLSTM(5)}),
    "nnx": (Everything("masked"), {"network": partial(modules.NNX, INPUTS, 5)}),
    "nnx-gru": (Everything("multi-masked"), {"network": partial(modules.NNXGRU, INPUTS, 5)}),
    "ppo_penalty": (Everything("multi-masked"), {"algorithm": "ppo_penalty", "advantage": "td"}),
    "trpo": (Everything("masked"), {"algorithm": "trpo", "network": GRU(size=4)}),
    "a2c": (
        Everything("box"),
        {"algorithm": "a2c", "advantage": "n_step", "extra_critic_steps": 3},
    ),
    "a3c": (Everything("box"), {"algorithm": A3C(workers=2), "network": GRU(size=4)}),
    "reinforce": (Everything("multi"), {"algorithm": "reinforce", "network": GRU(size=4)}),
    "q_learning": (Everything("masked", secret="open"), {"algorithm": "q_learning"}),
    "own": (Everything("discrete"), {"algorithm": Clipped(0.2)}),
}
LACKING = {
    **dict.fromkeys(("ppo_penalty", "trpo", "own"), frozenset({"clip_fraction"})),
    **dict.fromkeys(("a2c", "a3c"), frozenset({"clip_fraction", "approx_kl"})),
    "reinforce": {"clip_fraction", "approx_kl", "value_loss", "explained_variance"},
    "q_learning": {"clip_fraction", "approx_kl", "entropy", "policy_loss"},
}


class Case:
    """Two seeds, trained for three updates, one call at a time."""

    def __init__(self, name):
        self.name, (self.env, settings) = name, CASES[name]
        self.config = tiny_config(self.env, total_timesteps=96, learning_rate=0.03, **settings)
        self.trainer = make_trainer(self.config)
        self.traces = 0
        self.run = jax.jit(jax.vmap(self.update))
        self.start = self.end = jax.jit(jax.vmap(self.trainer.init))(keys(2))
        self.metrics = []
        for _ in range(3):
            self.end, metrics = self.run(self.end)
            self.metrics.append(metrics)

    def update(self, state):
        self.traces += 1
        return self.trainer.run(state, 1)


@pytest.fixture(
    scope="module",
    params=[pytest.param(x, marks=[pytest.mark.slow] * (x not in ("mlp", "gru"))) for x in CASES],
)
def case(request):
    return Case(request.param)


@pytest.mark.slow
def test_one_trace_serves_because_the_types_are_stable(case):
    assert case.traces == 1
    assert jax.tree.map(jax.typeof, case.start) == jax.tree.map(jax.typeof, case.end)


def test_each_seed_learns_its_own_finite_weights_from_legal_actions(case):
    assert all_finite((case.end.params, case.end.carry))
    assert not any(metrics["skipped_steps"].any() for metrics in case.metrics)
    for before, after in zip(
        *map(jax.tree.leaves, (case.start.params, case.end.params)), strict=True
    ):
        assert not np.array_equal(before, after)
    assert any(not np.array_equal(*weights) for weights in jax.tree.leaves(case.start.params))


def test_every_metric_is_there_and_only_those_that_it_lacks_are_nan(case):
    metrics = case.metrics[-1]
    assert len(metrics) == 13
    assert {x for x in metrics if np.isnan(metrics[x]).any()} == LACKING.get(case.name, set())


def test_the_ratio_is_one_before_the_first_step(case):
    if "approx_kl" in LACKING.get(case.name, ()):
        pytest.skip("it has no ratio")
    assert (case.metrics[0]["approx_kl"] > 1e-6).all()
    _, metrics = case.run(case.end)  # past the budget, so the rate is 0
    if case.name == "trpo":  # which has no rate, but advantages of mean 0
        assert abs(metrics["policy_loss"]).max() < 1e-6
    else:
        assert metrics["approx_kl"].max() < 1e-10
    assert not (metrics["clip_fraction"] > 0).any()


@pytest.mark.slow
def test_chunks_give_the_bits_of_one_call(case):
    whole = jax.jit(jax.vmap(make_train(case.config)))(keys(2))
    assert_programs_agree(whole.state, case.end)
    assert_programs_agree(whole.metrics, jax.tree.map(lambda *x: np.hstack(x), *case.metrics))


@pytest.mark.slow
def test_the_policy_acts_legally_and_only_its_critic_is_privileged(case):
    secret = case.env.secret

    @jax.jit
    def play(state):
        policy = case.trainer.policy(state)

        def second_step(obs):
            """As in training, where the secret is there to be seen."""
            flat, carry = policy.observations.flatten(obs), repeated(policy.initial_carry(), 40)
            return forward(policy, flat, forward(policy, flat, carry).carry)

        obs, legal = jax.vmap(case.env.observe)(keys(40))
        deployed = {name: x for name, x in obs.items() if name != "privileged"}
        action, _ = policy.step(deployed, policy.initial_carry(), jax.random.key(0))
        allowed = jax.vmap(case.env.allows)(legal, action)
        return second_step(obs), second_step({**obs, secret: -obs[secret]}), allowed

    outputs, changed, allowed = play(pick(case.end, 0))
    assert allowed.all()
    assert (outputs.value != changed.value).all() or case.name == "reinforce"
    same = jax.tree.all(jax.tree.map(np.array_equal, outputs.actor, changed.actor))
    assert same == (secret != "open")


@pytest.mark.slow
def test_evaluation_takes_no_illegal_action():
    trainer = make_trainer(tiny_config(Everything("multi-masked"), network=GRU(size=4)))
    stats = jax.jit(lambda key: trainer.evaluate(trainer.init(key), key, 99, False))(keys(1)[0])
    assert all_finite(stats.returns)
    assert set(stats.lengths.tolist()) == {1, 2, 3}


@pytest.mark.slow
@pytest.mark.parametrize("normalize_obs", [False, True])
def test_bytes_and_bools_are_stored_as_they_are(normalize_obs):
    trainer = recording_trainer(
        tiny_config(Everything("masked"), network="cnn", normalize_obs=normalize_obs)
    )
    out = jax.eval_shape(lambda key: trainer.run(trainer.init(key), 1), jax.random.key(0))
    rollout = out.metrics["rollout"]
    for obs in (rollout.obs, rollout.next_obs):
        assert [x.dtype for x in obs] == ["bool", "int32", "float32", "float32", "uint8", "bool"]


@pytest.mark.slow
def test_stepping_a_recurrent_policy_by_hand_repeats_the_rollout():
    env = Everything("box")
    trainer = recording_trainer(tiny_config(env, network=GRU(size=4), shared_trunk=True))
    start = jax.jit(trainer.init)(jax.random.key(0))
    start = start.replace(params=jax.tree.map(lambda x: x + 0.2, start.params))
    rollout = pick(jax.jit(partial(trainer.run, num_updates=1))(start).metrics["rollout"], 0)
    policy, step = trainer.policy(start), jax.jit(lambda *args: policy.step(*args))
    with pytest.raises(ValueError, match=r"recurrent.*policy\.step"):
        policy.act(env.observe(jax.random.key(0))[0])

    assert rollout.ended[:-1, 0].any()
    carry, std = policy.initial_carry(), np.exp(0.2)
    for time in range(8):
        obs = pick(policy.observations.unflatten(pick(rollout.obs, time)), 0)
        action, carry = step(obs, carry)
        mean = (action - 0.75) / 1.25  # from the bounds, -0.5 and 2
        log_prob = jax.scipy.stats.norm.logpdf(rollout.action[time, 0], mean, std).sum()
        assert_close(log_prob, rollout.log_prob[time, 0])
        carry = policy.initial_carry() if rollout.ended[time, 0] else carry

    with pytest.raises(ValueError, match=r"carry must come from initial_carry.*\(4,\).*\(5,\)"):
        policy.step(obs, {"shared": jnp.zeros(5)})
    with pytest.raises(ValueError, match=r"has no obs\['privileged'\]"):
        policy.value({**obs, "privileged": None})
