"""What an extension can do, against known answers."""

from dataclasses import dataclass
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import (
    A3C,
    GRU,
    Range,
    load_checkpoint,
    make_pbt,
    make_sharded_trainer,
    make_train,
    make_trainer,
    save_checkpoint,
)
from tests.helpers import assert_close, assert_programs_agree, assert_same_bits, keys, tiny_config
from tests.probes import Probe

KEY = jax.random.key(0)


def config(*extensions, **changes):
    settings = {"env_params": {"clock": 1.0, "match_reward": 1.0}, "learning_rate": 0.03}
    return tiny_config(Probe(), extensions=extensions, **settings | changes)


def trained(config, hparams=None):
    return jax.jit(make_train(config))(KEY, hparams)


@dataclass(frozen=True)
class Bonus:
    """It pays for each step, counts them in two ways, and fits one number to `goal`."""

    size: float = 2.0
    goal: float = 0.25

    def init(self, update):
        noise = nn.initializers.orthogonal()(update.key, (3, 3))
        state, steps = {"steps": 0, "noise": noise}, jnp.zeros(update.num_envs, int)
        return {"state": state, "per_env": steps, "params": (jnp.zeros(()),)}

    def after_rollout(self, update):
        ones = jnp.ones_like(update.reward, int)
        return {
            "reward": update.reward + self.size,
            "state": update.state | {"steps": update.state["steps"] + update.sum(ones)},
            "per_env": update.per_env + ones.sum(0),
            "metrics": {"cue": update.obs[..., 0].mean(), "cues": update.mean(update.obs[..., 0])},
        }

    def loss(self, update, minibatch):
        return jnp.square(update.params[0] - self.goal)


class Peek:
    """It reports whatever `look` finds in an update."""

    def __init__(self, hook, look):
        setattr(self, hook, lambda update: {"metrics": look(update)})


@pytest.mark.slow
def test_one_that_only_looks_leaves_the_learning_as_it_was(kernel):
    def look(update):
        return {
            "draw": jax.random.poisson(update.key, 99.0),
            "played": update.evaluate(2).returns[0],
        }

    plain, watched = (
        trained(config(*x, kernel=kernel)) for x in ([], [Peek("after_update", look)])
    )
    assert_programs_agree(watched.state, plain.state)
    assert len(set(watched.metrics["draw"].tolist())) > 1


def test_it_sees_each_step_with_what_it_led_to():
    def look(update):
        time, next_time = update.obs[..., 1], update.next_obs[..., 1]
        wrong = (next_time != time + 1) | (update.ended != (next_time == 5))
        return {"wrong": wrong.sum(), "ends": update.terminated.sum(), "progress": update.progress}

    metrics = trained(config(Peek("after_rollout", look))).metrics
    assert metrics["wrong"].tolist() == [0] * 4
    assert metrics["ends"].tolist() == metrics["episodes"].tolist() == [4, 8, 4, 8]
    assert metrics["progress"].tolist() == [0, 0.25, 0.5, 0.75]


@pytest.mark.slow
def test_its_rewards_are_learned_from_and_the_environments_are_reported():
    class Pay:
        def after_rollout(self, update):
            return {"reward": update.reward + 2}

    paid, rich = (
        trained(config(Pay())),
        trained(config(env_params={"clock": 1.0, "match_reward": 1.0, "reward": 3.0})),
    )
    assert_close(paid.state.params, rich.state.params)
    assert_close(paid.metrics["episode_return"], rich.metrics["episode_return"] - 10)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "a2c", A3C(workers=2), "reinforce", "q_learning"])
def test_its_params_are_trained_and_its_floats_are_swept(algorithm):
    train = make_train(config(Bonus(), algorithm=algorithm, total_timesteps=3200))
    goals = jnp.array([0.25, -0.5])
    state, metrics = jax.jit(jax.vmap(train, (None, 0)))(KEY, {"extensions.bonus.goal": goals})
    assert_close(state.params["extensions"]["bonus"][0], goals, atol=0.1)
    assert (metrics["bonus/loss"][:, -1] < metrics["bonus/loss"][:, 0] / 5).all()


@pytest.mark.slow
@pytest.mark.parametrize("network", ["mlp", GRU(size=4)])
def test_a_loss_that_is_the_entropy_bonus_learns_as_that_does(kernel, network):
    class Entropy:
        def init(self, update):
            return {"params": [jnp.ones(3)]}  # which the kernel must leave alone

        def loss(self, update, minibatch):
            return -0.5 * minibatch.with_obs(minibatch.obs).entropy

    ours = trained(config(Entropy(), ent_coef=0.0, kernel=kernel, network=network)).state.params
    assert ours.pop("extensions")["entropy"][0].tolist() == [1, 1, 1]
    assert_close(ours, trained(config(ent_coef=0.5, network=network)).state.params, 1e-2, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"shared_trunk": True, "network": GRU(size=4)}])
def test_features_are_what_the_actors_last_layer_reads_and_data_follows_its_sample(settings):
    class Check:
        def after_rollout(self, update):
            return {"data": (update.features, update.obs, update.next_obs)}

        def loss(self, update, minibatch):
            head = update.policy.params["actor"]["output"]
            logits = minibatch.features @ head["kernel"] + head["bias"]
            now = minibatch.features, minibatch.obs, minibatch.next_obs
            pairs = [*zip(now, minibatch.data, strict=True), (logits, minibatch.actor)]
            error = sum(jnp.abs(a - b).max() for a, b in pairs)
            return {"loss": 0.0, "metrics": {"error": error, "size": jnp.abs(logits).max()}}

    metrics = trained(config(Check(), learning_rate=0.0, **settings)).metrics
    assert metrics["error"].max() < 1e-5 < 1e-4 < metrics["size"].min()


@pytest.mark.slow
def test_a_loss_trains_the_extra_outputs_of_ones_own_network():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, obs):
            return nn.Dense(2)(obs), nn.Dense(1)(obs), {"guess": nn.Dense(1)(obs)[:, 0]}

    class Guess:
        def loss(self, update, minibatch):
            return jnp.square(minibatch.features["guess"] - minibatch.next_obs[:, 1])

    losses = trained(config(Guess(), network=Network(), total_timesteps=3200)).metrics["guess/loss"]
    assert losses[-1] < 0.01 < 1 < losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("network", ["mlp", GRU(size=4)])
def test_mirrored_samples_teach_what_no_rollout_shows(network, kernel):
    """The cue is never 0 here, so only the copies can show which action goes with it."""

    class AlwaysOne(Probe):
        def reset(self, key, params):
            state = super().reset(key, params)[1]._replace(cue=jnp.int32(1))
            return self.observe(state, params), state

    class Mirror:
        def after_advantages(self, update):
            obs = update.obs.at[..., 0].set(0.0).at[..., 2].set(1.0)
            return {"more_samples": {"obs": obs, "action": 1 - update.action}}

    def actions(*extensions):
        settings = {"env_params": {"length": 1, "match_reward": 1.0}, "total_timesteps": 1600}
        own = config(*extensions, network=network, kernel=kernel, **settings)
        trainer = make_trainer(own.replace(env=AlwaysOne()))
        policy = trainer.policy(trained(trainer.config).state)
        obs = jnp.array([[1.0, 0, 0], [0, 0, 1]])
        return policy.step(obs, policy.initial_carry())[0].tolist()

    assert (actions(), actions(Mirror())) == ([1, 1], [1, 0])


def test_changes_before_an_update_hold_for_it_alone_and_those_after_it_last():
    class Steer:
        def before_update(self, update):
            rate, reward = update.hparams["learning_rate"], update.env_params.reward
            return {"hparams": {"learning_rate": rate / 10}, "env_params": {"reward": 10 * reward}}

        def after_update(self, update):
            reward = update.env_params.reward + (update.metrics["episodes"] > 0)
            rate = 2 * update.hparams["learning_rate"]
            return {"hparams": {"learning_rate": rate}, "env_params": {"reward": reward}}

    settings = {"env_params": {"length": 4}, "anneal_lr": False}
    state, metrics = trained(config(Steer(), **settings))
    assert_close(metrics["learning_rate"], np.array([0.003, 0.006, 0.012, 0.024]))
    assert metrics["episode_return"].tolist() == [40, 80, 120, 160]
    assert (state.env_params.reward, state.hparams["learning_rate"]) == (5, pytest.approx(0.48))


def test_it_can_rewrite_the_policy():
    class Forget:
        def after_update(self, update):
            policy = update.policy
            return {"policy": policy.replace(params=jax.tree.map(jnp.zeros_like, policy.params))}

    assert not any(x.any() for x in jax.tree.leaves(trained(config(Forget())).state.params))


@pytest.mark.slow
def test_its_state_is_checkpointed_and_goes_on_exactly(tmp_path):
    trainer = make_trainer(config(Bonus()))
    run = jax.jit(jax.vmap(partial(trainer.run, num_updates=2)))
    half = run(jax.jit(jax.vmap(trainer.init))(keys(2))).state
    save_checkpoint(tmp_path, trainer.config, half)
    with pytest.raises(ValueError, match="extensions=bonus by name only"):
        load_checkpoint(tmp_path, {"env": Probe()})
    end = run(load_checkpoint(tmp_path, trainer.config)[1]).state
    assert_same_bits(end, run(half).state)
    assert end.extensions.common["extensions.bonus"]["steps"].tolist() == [128, 128]
    assert not np.allclose(*end.extensions.common["extensions.bonus"]["noise"])


@pytest.mark.devices(4)
@pytest.mark.slow
def test_replicas_share_its_state_and_split_that_of_each_environment():
    settings = {"eval_every": 2, "eval_episodes": 4, "log_info": ["time:sum"], "num_envs": 8}

    class Goals:
        def init(self, update):
            return {"per_env": jax.vmap(jax.random.uniform)(update.env_keys)}

    trainer = make_sharded_trainer(config(Bonus(), Goals(), **settings), 4, devices_per_agent=2)
    state, metrics = jax.jit(trainer.train)(keys(2))
    assert state.extensions.common["extensions.bonus"]["steps"].tolist() == [128, 128]
    assert state.extensions.by_env["extensions.bonus"].tolist() == [[16] * 8] * 2
    assert len(np.unique(state.extensions.by_env["extensions.goals"])) == 16
    assert_close(metrics["cue"], metrics["cues"])
    assert metrics["info/time:sum"].tolist() == [[15, 15]] * 2
    for leaf in jax.tree.leaves((state.params, state.extensions.common)):
        by_agent = {}
        for shard in leaf.addressable_shards:
            assert_same_bits(shard.data, by_agent.setdefault(shard.index[0].start, shard.data))


@pytest.mark.slow
def test_a_population_searches_its_floats_and_a_meta_gradient_reaches_them():
    pbt = make_pbt(config(Bonus()), {"extensions.bonus.size": Range(3, 4)}, population=2)
    assert (jax.jit(pbt)(KEY).schedules["extensions.bonus.size"] >= 3).all()

    def fitted(goal):
        out = make_train(config(Bonus(), eval_every=2))(KEY, {"extensions.bonus.goal": goal})
        return out.state.params["extensions"]["bonus"][0]

    assert jax.jit(jax.grad(fitted))(0.1) > 0.1


@pytest.mark.slow
def test_copies_stay_out_of_the_kl_and_later_extensions_see_only_the_real_ones():
    class Noisy:
        def after_advantages(self, update):
            obs = update.obs + 30 * jax.random.normal(update.key, update.obs.shape)
            return {"more_samples": [{"obs": obs}, {"action": 1 - update.action}]}

    steps = Peek("after_advantages", lambda x: {"steps": x.sum(jnp.ones_like(x.advantage))})
    metrics = trained(config(Noisy(), steps, learning_rate=0.0)).metrics
    assert metrics["approx_kl"].max() < 1e-10
    assert not metrics["clip_fraction"].any()
    assert metrics["steps"].tolist() == [32] * 4


@pytest.mark.slow
@pytest.mark.parametrize("in_place", [False, True])
def test_a_copy_keeps_its_originals_log_prob_but_a_changed_sample_gets_its_own(in_place):
    class Far:
        """Its actions are 100 standard deviations from the policy's."""

        def after_advantages(self, update):
            far = {"action": update.action + 100}
            return far if in_place else {"more_samples": far}

        def loss(self, update, minibatch):
            return {"metrics": {"ratio": minibatch.ratio}}

    settings = {"extensions": [Far()], "learning_rate": 0.0, "ent_coef": 0.0}
    metrics = trained(tiny_config("Pendulum-v1", **settings)).metrics
    assert_close(metrics["ratio"], np.full(4, 1 if in_place else 0.5), atol=1e-2)


@pytest.mark.slow
def test_exact_copies_leave_the_kl_as_it_was():
    class Twice:
        def after_advantages(self, update):
            return {"more_samples": {"action": update.action}}

    plain, twice = (trained(config(*x, num_minibatches=1)).metrics for x in ([], [Twice()]))
    assert plain["approx_kl"][0] > 0
    np.testing.assert_allclose(twice["approx_kl"][0], plain["approx_kl"][0], rtol=0.01)


@pytest.mark.slow
def test_a_loss_draws_anew_in_each_epoch_and_its_data_adds_up():
    class Draws:
        def after_rollout(self, update):
            return {"data": {"a": update.reward}}

        def after_advantages(self, update):
            return {"data": {"b": update.data["a"] + 1}}

        def loss(self, update, minibatch):
            draw, gap = jax.random.uniform(update.key), minibatch.data["b"] - minibatch.data["a"]
            return {"metrics": {"draw": draw, "square": draw**2, "gap": gap}}

    metrics = trained(config(Draws(), num_minibatches=1, update_epochs=8)).metrics
    assert (metrics["square"] - metrics["draw"] ** 2 > 0.01).all()
    assert metrics["gap"].tolist() == [1] * 4


def test_reading_next_observations_that_the_environment_hides_gets_a_warning():
    class Hiding(Probe):
        def step(self, *arguments):
            return *super().step(*arguments)[:-1], {}

    peek = Peek("after_rollout", lambda update: {"x": update.next_obs.sum()})
    with pytest.warns(UserWarning, match="may be the next one's first"):
        make_trainer(config(peek, bootstrap_truncation=False).replace(env=Hiding()))
