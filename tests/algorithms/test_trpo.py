import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from purejaxppo import TRPO, gae, make_train, make_trainer
from purejaxppo.agent.policy import forward
from tests.algorithms.test_ppo import Recorder
from tests.helpers import all_finite, assert_close, recorded_updates, tiny_config
from tests.probes import Probe


def actor_at(update, params):
    return forward(update.policy.replace(params=params), update.rollout.obs).actor


def true_kl(update):
    old, new = (actor_at(update, x) for x in (update.policy.params, update.state.params))
    if old.log_std is None:
        old, new = jax.nn.log_softmax(old.location), jax.nn.log_softmax(new.location)
        return (np.exp(old) * (old - new)).sum(-1).mean()
    spread = (np.exp(2 * old.log_std) + (old.location - new.location) ** 2) / np.exp(
        2 * new.log_std
    )
    return (new.log_std - old.log_std + spread / 2 - 0.5).sum(-1).mean()


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
def test_the_step_is_that_of_an_explicit_fisher_solve(continuous):
    algorithm = TRPO(max_kl=0.002, damping=0.05, cg_steps=60)
    plain = {"normalize_reward": False, "normalize_advantages": False, "ent_coef": 0}
    config = tiny_config(Recorder(continuous), hidden_sizes=(3,), algorithm=algorithm, **plain)
    update = recorded_updates(config, 2)[1]
    policy, steps = update.policy, update.rollout
    start, unflatten = ravel_pytree(policy.params["actor"])

    def outputs(weights):
        actor = actor_at(update, policy.params | {"actor": unflatten(weights)})
        if continuous:
            log_std = jnp.broadcast_to(actor.log_std, actor.location.shape)
            return jnp.concatenate([actor.location, log_std], -1).reshape(32, 4)
        return jax.nn.log_softmax(actor.location).reshape(32, 3)

    now, slopes = (np.asarray(x, float) for x in (outputs(start), jax.jacobian(outputs)(start)))
    if continuous:
        variance = np.exp(2 * now[:, 2:])
        information = np.hstack([1 / variance, np.full((32, 2), 2)])
        error = steps.action.reshape(32, 2) - now[:, :2]
        score = np.hstack([error / variance, error**2 / variance - 1])
    else:
        information, score = np.exp(now), np.eye(3)[steps.action.ravel()]
    values, following = (forward(policy, obs).value for obs in (steps.obs, steps.next_obs))
    advantages = gae(steps.reward, values, following, steps.terminated, steps.truncated, 0.99, 0.95)
    gradient = np.einsum("s,sa,sai->i", advantages.ravel(), score, slopes) / 32
    fisher = np.einsum("sa,sai,saj->ij", information, slopes, slopes) / 32
    direction = np.linalg.solve(fisher + 0.05 * np.eye(len(start)), gradient)
    whole = direction * np.sqrt(2 * 0.002 / (direction @ gradient))

    taken = ravel_pytree(update.state.params["actor"])[0] - start
    share = min([1, 0.7], key=lambda share: np.abs(taken - share * whole).max())
    assert_close(taken, share * whole, rtol=1e-2, atol=2e-5)
    assert_close(update.metrics["grad_norm"], np.linalg.norm(gradient))


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
def test_it_never_passes_its_limit(continuous):
    """So large a limit is far outside the quadratic model, and the critic shares the trunk."""
    algorithm = TRPO(max_kl=0.8, damping=1e-4)
    config = tiny_config(Recorder(continuous), algorithm=algorithm, shared_trunk=True)
    updates = recorded_updates(config.replace(learning_rate=0.1), 12)
    kls = np.array([true_kl(update) for update in updates])
    assert 0.4 < kls.max() <= 0.8
    assert_close(np.array([update.metrics["approx_kl"] for update in updates]), kls, 1e-3, 1e-5)


@pytest.mark.slow
def test_a_nan_or_a_flat_batch_leaves_the_policy_as_it_was():
    config = tiny_config(Probe(), algorithm="trpo", total_timesteps=32, ent_coef=0, gamma=0.0)
    trainer = make_trainer(config)

    def one_update(params):
        start = trainer.init(jax.random.key(0), None, params)
        start = start.replace(params=jax.tree.map(jnp.zeros_like, start.params))
        return trainer.run(start, 1)

    cases = {"bad_reward_at": jnp.array([3, -1]), "reward": jnp.array([1.0, 0.0])}
    state, metrics = jax.jit(jax.vmap(one_update))(cases)
    assert not any(x.any() for x in jax.tree.leaves(state.params["actor"]))
    assert all_finite(state.params)
    assert (metrics["skipped_steps"].ravel() > 0).tolist() == [True, False]


def test_a_network_needs_weights_of_the_critics_own():
    import flax.linen as nn

    class Unnamed(nn.Module):
        @nn.compact
        def __call__(self, obs):
            return nn.Dense(2)(obs), nn.Dense(1)(obs)

    train = make_train(tiny_config(Probe(), algorithm="trpo", network=Unnamed()))
    with pytest.raises(ValueError, match="names with 'critic'"):
        jax.eval_shape(train, jax.random.key(0))
