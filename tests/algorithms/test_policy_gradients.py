"""The penalty, A2C, A3C, REINFORCE and extra critic steps, against gradients worked out here."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from purejaxppo import A3C, REINFORCE, NStep, clipped_objective, gae, make_train, make_trainer
from purejaxppo.agent.policy import forward
from tests.algorithms.test_ppo import Recorder
from tests.helpers import (
    assert_close,
    assert_programs_agree,
    keys,
    pick,
    recorded_updates,
    tiny_config,
)
from tests.probes import Probe

RATE = 0.3
# With these, a step is the gradient times the rate.
PLAIN = {
    "optimizer": optax.sgd,
    "learning_rate": RATE,
    "max_grad_norm": float("inf"),
    "anneal_lr": False,
    "normalize_reward": False,
    "normalize_advantages": False,
}
DISCRETE, CONTINUOUS = (tiny_config(Recorder(x), **PLAIN) for x in (False, True))
KEY = jax.random.key(0)


def trained(config):
    return jax.jit(make_train(config))(KEY)


def chosen_log_probs(policy, params, obs, action):
    logits = forward(policy.replace(params=params), obs).actor.location
    return jnp.take_along_axis(jax.nn.log_softmax(logits), action[..., None], -1)[..., 0]


@pytest.mark.slow
@pytest.mark.parametrize("config", [DISCRETE, CONTINUOUS], ids=["discrete", "box"])
def test_one_epoch_of_one_minibatch_of_ppo_is_a2c(config):
    config = config.replace(update_epochs=1, num_minibatches=1, learning_rate=0.02)
    ppo, a2c = trained(config), trained(config.replace(algorithm="a2c"))
    assert_close(a2c.state.params, ppo.state.params, atol=1e-5)
    assert_close(a2c.metrics["grad_norm"], ppo.metrics["grad_norm"])
    assert a2c.metrics.keys() == ppo.metrics.keys()
    assert np.isnan(a2c.metrics["clip_fraction"]).all()


@pytest.mark.slow
def test_one_worker_of_a3c_is_a2c(kernel):
    config = tiny_config(Recorder(True), kernel=kernel, learning_rate=0.03, extra_critic_steps=1)
    a2c, a3c = (trained(config.replace(algorithm=x)) for x in ("a2c", A3C(workers=1)))
    assert_close((a3c.state.params, a3c.metrics), (a2c.state.params, a2c.metrics))


@pytest.mark.slow
def test_each_worker_acts_and_differentiates_with_its_own_stale_copy():
    config = DISCRETE.replace(algorithm=A3C(workers=3), num_envs=6, ent_coef=0, learning_rate=0.05)
    updates = recorded_updates(config, 3)
    policy = updates[0].policy

    @jax.jit
    @partial(jax.grad, has_aux=True)
    def gradient(params, steps):
        values, following = (
            forward(policy.replace(params=params), obs).value for obs in (steps.obs, steps.next_obs)
        )
        advantages = gae(
            steps.reward, values, following, steps.terminated, steps.truncated, 0.99, 0.95
        )
        advantages, targets = jax.lax.stop_gradient((advantages, advantages + values))
        log_probs = chosen_log_probs(policy, params, steps.obs, steps.action)
        return (0.5 * (values - targets) ** 2 - log_probs * advantages).mean(), log_probs

    shared, copies = policy.params, [policy.params] * 3
    for update in updates:
        for worker in range(3):
            steps = pick(update.rollout, slice(None), slice(worker, None, 3))
            grads, log_probs = gradient(copies[worker], steps)
            assert_close(steps.log_prob, log_probs)
            shared = copies[worker] = jax.tree.map(lambda x, g: x - 0.05 * g, shared, grads)
        assert_close(update.state.params, shared, atol=1e-5)


@pytest.mark.slow
def test_beta_grows_above_the_desired_kl_and_shrinks_below_it():
    config = CONTINUOUS.replace(algorithm="ppo_penalty", optimizer="adam", learning_rate=0.01)
    train = jax.jit(jax.vmap(make_train(config.replace(total_timesteps=96)), (None, 0)))
    hparams = {
        "algorithm.desired_kl": jnp.array([1e-9, 1e9, 1e9, 1e-9]),
        "algorithm.beta": jnp.array([1.0, 1.0, 100.0, 1.0]),
        "learning_rate": jnp.array([0.01, 0.01, 0.01, 0.0]),
    }
    out = train(KEY, hparams)
    assert out.state.algorithm_state.beta_factor.tolist() == [8, 1 / 8, 1 / 8, 1 / 8]
    _, weak, strong, _ = out.metrics["approx_kl"].mean(1)
    assert strong < weak / 2


@pytest.mark.slow
def test_beta_stays_when_the_kl_is_as_desired():
    config = DISCRETE.replace(algorithm="ppo_penalty", total_timesteps=32)
    (update,) = recorded_updates(config, 1)
    old, new = (
        jax.nn.log_softmax(
            forward(update.policy.replace(params=x), update.rollout.obs).actor.location
        )
        for x in (update.policy.params, update.state.params)
    )
    kl = (np.exp(old) * (old - new)).sum(-1).mean()
    desired = {"algorithm.desired_kl": kl / jnp.array([1.55, 1.45, 1 / 1.45, 1 / 1.55])}
    out = jax.jit(jax.vmap(make_train(config), (None, 0)))(KEY, desired)
    assert out.state.algorithm_state.beta_factor.tolist() == [2, 1, 1, 0.5]


@pytest.mark.slow
@pytest.mark.parametrize(("returns", "scaled"), [("to_go", False), ("total", True)])
def test_reinforce_follows_the_returns_of_first_episodes_less_their_moving_mean(returns, scaled):
    algorithm = REINFORCE(returns=returns, baseline_rate=0.25)
    config = DISCRETE.replace(
        algorithm=algorithm, gamma=0.9, ent_coef=0, normalize_advantages=scaled, learning_rate=0.05
    )
    baseline = None
    for update in recorded_updates(config, 3):
        steps, policy = update.rollout, update.policy
        lengths = np.argmax(steps.ended, axis=0) + 1
        earned = [steps.reward[:length, env] for env, length in enumerate(lengths)]
        assert lengths.min() < lengths.max()
        assert update.metrics["episodes"] == 4
        assert_close(update.metrics["episode_length"], lengths.mean())
        assert_close(update.metrics["episode_return"], np.mean([x.sum() for x in earned]))

        times, envs = np.nonzero(np.arange(8)[:, None] < lengths)
        later = [earned[env][time:] for time, env in zip(times, envs, strict=True)]
        to_go = [x @ 0.9 ** np.arange(len(x)) for x in later]
        targets = np.array(to_go if returns == "to_go" else [earned[env].sum() for env in envs])
        baseline = targets.mean() if baseline is None else baseline
        weights = targets - baseline
        weights /= np.sqrt(np.mean(weights**2)) if scaled else 1
        baseline += 0.25 * (targets.mean() - baseline)

        obs, action = pick((steps.obs, steps.action), times, envs)
        log_probs = partial(chosen_log_probs, policy, obs=obs, action=action)
        (grads,) = jax.vjp(log_probs, policy.params)[1](jnp.float32(weights / len(weights)))
        expected = jax.tree.map(lambda x, g: x + 0.05 * g, policy.params, grads)
        assert_close(update.state.params, expected, atol=1e-5)
    with pytest.raises(ValueError, match="without a critic"):
        policy.value([0.0, 0.0])


@pytest.mark.slow
def test_reinforce_starts_every_update_afresh_and_cuts_off_at_num_steps():
    config = tiny_config(Probe(), algorithm="reinforce", env_params={"length": 99, "clock": 1.0})
    for update in recorded_updates(config, 2):
        assert update.rollout.obs[0][:, 0, 1].tolist() == list(range(8))
        assert update.metrics["episode_return"] == 8


@pytest.mark.slow
@pytest.mark.parametrize("shared_trunk", [False, True])
def test_extra_critic_steps_move_only_the_critic_towards_its_targets(shared_trunk):
    config = tiny_config(Probe(), total_timesteps=32, shared_trunk=shared_trunk, gamma=0.0)
    config = config.replace(normalize_reward=False, learning_rate=0.01)
    usual, more = (trained(config.replace(extra_critic_steps=x)).state for x in (0, 301))
    assert_close(more.params | {"critic": 0}, usual.params | {"critic": 0})
    assert more.critic_opt_state.steps == 301
    values = [make_trainer(config).policy(x).value([1.0, 0, 0]) for x in (usual, more)]
    assert abs(values[1] - 1) < 0.01 < 0.1 < abs(values[0] - 1)


@pytest.mark.parametrize(
    ("named", "gae_lambda"), [(("td", NStep(steps=1)), 0.0), (("monte_carlo", NStep(steps=8)), 1.0)]
)
@pytest.mark.slow
def test_the_estimators_train_alike_at_their_limits(named, gae_lambda):
    config = DISCRETE.replace(algorithm="a2c", learning_rate=0.02)
    expected = trained(config.replace(gae_lambda=gae_lambda)).state.params
    for advantage in named:
        assert_close(trained(config.replace(advantage=advantage)).state.params, expected, atol=1e-5)


@dataclass(frozen=True)
class Clipped:
    width: float = 5.0
    repeats: int = 1

    def objective(self, steps):
        return sum([clipped_objective(steps.ratio, steps.advantage, self.width)] * self.repeats)


@pytest.mark.slow
@pytest.mark.default_compiler
def test_an_own_objective_reads_its_swept_numbers():
    # The kernel's own copy of PPO's loss rounds differently.
    config = tiny_config(Recorder(False), learning_rate=0.1, kernel="xla")
    widths = jnp.array([0.01, 0.3])
    own = make_train(config.replace(algorithm=Clipped()))
    actual = jax.jit(jax.vmap(own))(keys(2), {"algorithm.width": widths})
    expected = jax.jit(jax.vmap(make_train(config)))(keys(2), {"clip_eps": widths})
    assert_programs_agree(actual.state.params, expected.state.params)


@pytest.mark.parametrize(
    ("objective", "problem"),
    [(lambda _, steps: steps.kl.mean(), r"gave the shape \(\)"), (lambda _, x: x.rato, "rato")],
)
def test_a_wrong_objective_is_refused_early(objective, problem):
    with pytest.raises(ValueError, match=rf"Mine.objective\(steps\) must give one.*{problem}"):
        make_train(DISCRETE.replace(algorithm=type("Mine", (), {"objective": objective})()))
