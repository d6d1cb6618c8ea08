import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from purejaxppo import load_policy, make_train, make_trainer
from purejaxppo.agent.distributions import BoxActions
from purejaxppo.agent.families import BetaActions, CustomActions
from purejaxppo.core.types import ActorOutput
from tests.helpers import assert_close, assert_same_bits, random_policy, tiny_config
from tests.probes import Everything, Probe, Target

KEY = jax.random.key(0)
LINE = BoxActions(jnp.float32(0), jnp.float32(4), (), jnp.float32)


def outputs(*numbers, count=1):
    return ActorOutput(jnp.tile(jnp.array(numbers, jnp.float32), (count, 1)), None)


def laplace(loc, log_scale, smallest=1e-3):
    return distrax.Laplace(loc, smallest + jnp.exp(log_scale))


@pytest.mark.slow
@pytest.mark.parametrize("given", [(0.0, 0.0), (-20.0, 3.0), (40.0, 1.0)])
def test_the_beta_is_scipys_stretched_to_the_bounds(given):
    actions, (a, b) = BetaActions(LINE), 1 + np.logaddexp(0, given)
    exact = stats.beta(a, b, loc=-1, scale=2)
    drawn = actions.sample(outputs(*given, count=100_000), actions.noise(KEY, (100_000,)))
    assert stats.kstest(drawn[:, 0], exact.cdf).pvalue > 1e-3
    actor = outputs(*given, count=5)
    assert_close(actions.log_prob(actor, drawn[:5]), exact.logpdf(drawn[:5, 0]), 1e-3, 1e-4)
    assert_close(actions.entropy(actor)[0], exact.entropy(), 1e-3, 1e-4)
    assert_close(
        actions.to_env(actions.sample(actor, 0.0))[0], 4 * (a - 1) / (a + b - 2), atol=1e-5
    )
    other = stats.beta(*[1 + np.log(2)] * 2, loc=-1, scale=2)
    kl = exact.expect(lambda x: exact.logpdf(x) - other.logpdf(x))
    assert_close(actions.kl(outputs(*given), outputs(0, 0))[0], kl, 1e-3, 1e-4)
    assert np.isfinite(actions.log_prob_in_env(outputs(*given, count=2), jnp.array([0, 4.0]))).all()


def test_ones_own_gets_an_array_for_each_argument_and_sums_over_dimensions():
    actions = CustomActions(BoxActions(-jnp.ones(2), jnp.ones(2), (2,), jnp.float32), laplace)
    actor = outputs(0.5, -0.5, 0, 1, count=20_000)
    exact = stats.laplace([0.5, -0.5], 1e-3 + np.exp([0, 1]))
    drawn = actions.sample(actor, actions.noise(KEY, (20_000,)))
    assert stats.kstest(exact.cdf(drawn).ravel(), "uniform").pvalue > 1e-3
    assert_close(actions.log_prob(actor, drawn), exact.logpdf(drawn).sum(1))
    assert_close(actions.entropy(actor)[0], exact.entropy().sum())
    assert actions.sample(actor, 0.0)[0].tolist() == [0.5, -0.5]


def test_an_entropy_with_no_closed_form_is_estimated_and_so_is_its_gradient():
    class Opaque(distrax.Normal):
        def entropy(self):
            raise NotImplementedError

    actions = CustomActions(LINE, lambda mean, log_std: Opaque(mean, jnp.exp(log_std)))
    means = jax.random.normal(KEY, (20_000,))

    def entropy(shift):
        return actions.entropy(ActorOutput(jnp.stack([means, 0 * means], 1) + shift, None)).mean()

    value, slope = jax.value_and_grad(entropy)(jnp.array([0, 0.5]))
    assert_close((value, slope), (stats.norm.entropy() + 0.5, np.array([0, 1])), atol=0.03)


BOUNDED = {"low": jnp.full((2, 2), -2.0), "high": jnp.full((2, 2), 30.0)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distribution", "algorithm"), [("beta", "ppo"), (laplace, "ppo"), ("beta", "trpo")]
)
def test_it_learns_a_target_with_legal_actions(distribution, algorithm):
    settings = {"distribution": distribution, "algorithm": algorithm, "env_params": BOUNDED}
    config = tiny_config(
        Target(), total_timesteps=25_600, learning_rate=0.02, num_envs=16, **settings
    )
    state = jax.jit(make_train(config))(KEY).state
    action = make_trainer(config).policy(state).act(jnp.ones(1))
    assert_close(action, Target.default_params.target, atol=2.5)
    assert not state.envs.state.any()


@pytest.mark.slow
def test_ones_own_serves_discrete_actions():
    def cool(logits):
        return distrax.Softmax(logits, temperature=0.5)

    settings = {"env_params": {"length": 1, "match_reward": 1.0}, "total_timesteps": 1600}
    train = make_train(tiny_config(Probe(), distribution=cool, learning_rate=0.03, **settings))
    assert jax.jit(train)(KEY).metrics["episode_return"][-1] > 1.9


@pytest.mark.slow
@pytest.mark.parametrize("distribution", ["beta", laplace])
def test_a_policy_is_saved_and_exported_with_it(distribution, tmp_path):
    policy, obs = (
        random_policy(tiny_config("Pendulum-v1", distribution=distribution)),
        np.eye(3, dtype="f"),
    )
    policy.save(tmp_path / "a.npz")
    if own := {"distribution": laplace} if distribution is laplace else {}:
        with pytest.raises(ValueError, match="laplace, by name only"):
            load_policy(tmp_path / "a.npz")
    assert_same_bits(load_policy(tmp_path / "a.npz", **own).act(obs, KEY), policy.act(obs, KEY))
    policy.export(tmp_path / "a.stablehlo")
    exported = jax.export.deserialize((tmp_path / "a.stablehlo").read_bytes())
    assert_close(exported.call(obs), policy.act(obs))


@pytest.mark.parametrize(
    ("env", "changes", "problem"),
    [
        (Probe(), {"distribution": "beta"}, "is for Box actions"),
        (Target(), {"distribution": "beta"}, "to be finite"),
        (Target(), {"distribution": "normal"}, "Unknown distribution"),
        (Target(), {"distribution": "beta", "squash_actions": True}, "is for.*gaussian"),
        (Target(), {"distribution": distrax.Normal(0, 1)}, "ready-built"),
        (Target(), {"distribution": lambda x: x}, r"arrays of shape \(4,\).*AttributeError"),
        (Target(), {"distribution": lambda x: distrax.Normal(x[:2], 1)}, r"have the shape \(2,\)"),
        (Everything("masked"), {"distribution": distrax.Softmax}, "an action mask"),
    ],
)
def test_one_that_does_not_suit_is_explained(env, changes, problem):
    with pytest.raises(ValueError, match=problem):
        make_trainer(tiny_config(env, **changes))
