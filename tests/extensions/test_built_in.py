"""Schedules, evaluation during training, and metrics from `info`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import AdaptiveKL, Config, make_train, make_trainer
from tests.helpers import assert_close, assert_programs_agree, assert_same_bits, keys, tiny_config
from tests.probes import Probe

KEY = jax.random.key(0)
CONFIG = tiny_config(Probe(), env_params={"clock": 1.0, "match_reward": 1.0}, learning_rate=0.03)


def test_each_schedule_is_a_factor_that_holds_past_the_end():
    schedules = {"ent_coef": "linear", "learning_rate": "cosine", "target_kl": "linear"}
    trainer = make_trainer(CONFIG.replace(schedules=schedules | {"clip_eps": lambda x: 1 - x / 2}))
    with pytest.warns(UserWarning, match="2 of these 6 will learn nothing"):
        state, metrics = jax.jit(lambda key: trainer.run(trainer.init(key), 6))(KEY)
    progress = np.array([0, 0.25, 0.5, 0.75, 1, 1])
    assert_close(metrics["ent_coef"], 0.01 * (1 - progress))
    assert_close(metrics["clip_eps"], 0.2 * (1 - progress / 2))
    assert_close(metrics["learning_rate"], 0.03 * np.cos(np.pi * progress / 2) ** 2)
    assert np.isinf(metrics["target_kl"]).all()
    assert state.hparams["ent_coef"] == pytest.approx(0.01)


@pytest.mark.slow
def test_the_update_learns_with_the_scheduled_numbers(kernel):
    numbers = {"ent_coef": 0.5, "gamma": 0.6, "clip_eps": 0.02}
    doubled = {name: value / 2 for name, value in numbers.items()}
    doubled["schedules"] = dict.fromkeys(numbers, lambda _: 2.0)
    plain, scheduled = (
        jax.jit(make_train(CONFIG.replace(kernel=kernel, **x)))(KEY) for x in (numbers, doubled)
    )
    assert_close(scheduled.state.params, plain.state.params)


@pytest.mark.slow
def test_the_adaptive_rate_follows_the_kl_within_its_bounds():
    schedules = {"learning_rate": AdaptiveKL(min_rate=0.002, max_rate=0.05)}
    train = make_train(CONFIG.replace(schedules=schedules, learning_rate=0.01, total_timesteps=640))
    desired = np.array([1e-8, 1e-3, 1e3], np.float32)
    sweep = jax.jit(jax.vmap(train, (None, 0)))
    metrics = sweep(KEY, {"schedules.learning_rate.desired_kl": desired}).metrics
    rates, excess = metrics["learning_rate"], metrics["approx_kl"] / desired[:, None]
    steps = np.select([excess > 2, excess < 0.5], [1 / 1.5, 1.5], 1)
    assert_close(rates[:, 1:], np.clip(rates * steps, 0.002, 0.05)[:, :-1])
    assert_close(rates[::2, -1], np.array([0.002, 0.05]))
    assert len(np.unique(steps[1])) > 1


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"schedules": "linear"}, "must be a mapping"),
        ({"schedules": {"entropy_coef": "linear"}}, "Did you mean 'ent_coef'"),
        ({"schedules": {"num_envs": "linear"}}, "No other setting can change"),
        ({"schedules": {"gamma": "linar"}}, "Did you mean 'linear'"),
        ({"schedules": {"gamma": 0.5}}, "a function from the progress"),
        ({"schedules": {"gamma": "adaptive"}}, "only learning_rate"),
        ({"schedules": {"gamma": lambda x: 1 if x < 0.5 else 0}}, r"jnp\.where in place of if"),
        ({"schedules": {"gamma": lambda x: jnp.ones(2)}}, r"gave the shape \(2,\)"),
        ({"schedules": {"gamma": lambda x: 0.5 - x}}, "of 0 or more"),
        ({"schedules": {"gamma": lambda x: 1 + x}}, "at its largest.*from 0 to 1"),
        ({"schedules": {"clip_eps": "linear"}, "algorithm": "a2c"}, "has no effect"),
        ({"schedules": {"learning_rate": "adaptive"}, "algorithm": "trpo"}, "doesn't measure"),
        ({"log_info": ["tim"]}, "Did you mean 'time'"),
        ({"log_info": ["final_observation"]}, r"one number.*\(3,\)"),
        ({"log_info": [3]}, "list of names"),
        ({"eval_every": 0}, "1 or more"),
    ],
)
def test_bad_settings_are_explained(changes, problem):
    with pytest.raises(ValueError, match=problem):
        make_trainer(CONFIG.replace(**changes))


@pytest.mark.slow
def test_evaluation_holds_its_last_value_and_changes_nothing_that_is_learned(kernel):
    config = CONFIG.replace(total_timesteps=7 * 32, kernel=kernel)
    plain, (state, metrics) = (
        jax.jit(jax.vmap(make_train(config.replace(eval_every=x))))(keys(2)) for x in (None, 3)
    )
    returns = metrics.pop("eval_return")
    assert_programs_agree((state.params, metrics), (plain.state.params, plain.metrics))
    assert np.isnan(returns[:, :2]).all()
    assert_same_bits(returns[:, 3:5], returns[:, [2, 2]])
    assert ((returns[:, 2:] >= 5) & (returns[:, 2:] <= 6)).all()


@pytest.mark.slow
def test_it_plays_only_when_it_is_due_even_under_vmap():
    played = []

    class Counted(Probe):
        def reset(self, key, params):
            jax.debug.callback(lambda: played.append(1))
            return super().reset(key, params)

        def step(self, key, state, action, params):
            return Probe().step(key, state, action, params)

    config = CONFIG.replace(env=Counted(), total_timesteps=7 * 32, eval_every=3, eval_episodes=1)
    trainer, counts = make_trainer(config), []
    state = jax.jit(jax.vmap(trainer.init))(keys(2))
    run = jax.jit(jax.vmap(partial(trainer.run, num_updates=1)))
    for _ in range(7):
        jax.effects_barrier()
        played.clear()
        state = jax.block_until_ready(run(state).state)
        counts.append(bool(played))
    assert counts == [False, False, True, False, False, True, True]


@pytest.mark.slow
def test_the_best_policy_is_that_of_the_best_evaluation():
    class Prize:
        def after_update(self, update):
            return {"env_params": {"reward": jnp.array([9.0, 2, 3, 0])[update.index]}}

    trainer = make_trainer(CONFIG.replace(eval_every=1, extensions=[Prize()], normalize_obs=True))
    state, run = jax.jit(trainer.init)(KEY), jax.jit(partial(trainer.run, num_updates=1))
    policies = [trainer.policy(state := run(state).state) for _ in range(4)]
    assert_same_bits(trainer.policy(state, best=True), policies[1])
    assert not np.allclose(*(x.params["actor"]["output"]["bias"] for x in policies[1:3]))

    plain = make_trainer(CONFIG)
    with pytest.raises(ValueError, match="without eval_every"):
        plain.policy(jax.eval_shape(plain.init, KEY), best=True)
    with pytest.raises(ValueError, match="began without eval_every"):
        make_trainer(CONFIG.replace(eval_every=1)).run(jax.jit(plain.init)(KEY), 1)


@pytest.mark.slow
@pytest.mark.parametrize(("num_steps", "algorithm"), [(3, "ppo"), (8, "reinforce")])
def test_info_is_reduced_over_whole_episodes_also_across_rollouts(num_steps, algorithm):
    """The time runs from 1 to 5, and the peak is 0 at time 2."""
    expected = {"time": 5, "time:sum": 15, "time:mean": 3, "nested/peak, of two:max": 0}
    config = CONFIG.replace(log_info=list(expected), num_steps=num_steps, algorithm=algorithm)
    metrics = jax.jit(make_train(config))(KEY).metrics
    for name, value in expected.items():
        assert_close(metrics[f"info/{name}"], value + 0 * metrics["episode_return"])
    assert np.isnan(metrics["info/time"][0]) == (num_steps < 5)


@pytest.mark.filterwarnings("ignore:Brax System")
@pytest.mark.slow
def test_braxs_metrics_are_summed_and_so_add_up_to_the_return():
    terms = ["reward_dist", "reward_ctrl"]
    config = Config(
        env="brax/reacher",
        env_kwargs={"backend": "spring"},
        env_params={"max_steps_in_episode": 4},
        log_info=terms,
        **{"num_envs": 2, "num_steps": 4, "total_timesteps": 16},
    )
    metrics = jax.jit(make_train(config))(KEY).metrics
    assert_close(sum(metrics[f"info/{x}"] for x in terms), metrics["episode_return"])
