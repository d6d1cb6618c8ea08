"""`Symmetry`, `Distill` and `recompute_advantages`, against samples that are worked out apart."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import Distill, Symmetry, gae, make_train, make_trainer
from purejaxppo.agent.policy import outputs_for
from tests.envs.test_sim_to_real import Echo
from tests.helpers import assert_close, assert_same_bits, random_policy, tiny_config
from tests.probes import Probe, box


def first_update(config):
    """Take one update. The last result has the params and the batch of each `take_steps`."""
    trainer, seen = make_trainer(config.replace(kernel="xla")), []
    take_steps = trainer.algorithm.take_steps

    def noting(state, policy, batch, *rest):
        jax.debug.callback(lambda *x: seen.append(x), state.params, batch, ordered=True)
        return take_steps(state, policy, batch, *rest)

    trainer.algorithm.take_steps = noting
    state = jax.jit(trainer.init)(jax.random.key(0))
    out = jax.block_until_ready(jax.jit(partial(trainer.run, num_updates=1))(state))
    jax.effects_barrier()
    return trainer, state, out, seen


def test_symmetry_mirrors_each_frame_and_the_action_in_the_environments_units():
    def mirror_obs(obs):
        return {"state": obs["state"][::-1], "privileged": -obs["privileged"]}

    symmetry = Symmetry(mirror_obs, lambda action: -action)
    *_, ((_, batch),) = first_update(tiny_config(Echo(), obs_history=2, extensions=[symmetry]))
    batch = jax.tree.map(lambda x: x.reshape(8, 2, 4, *x.shape[1:]), batch)
    real, copy = (jax.tree.map(lambda x, i=i: x[:, i], batch) for i in (0, 1))
    assert_same_bits(copy.obs, (-real.obs[0], real.obs[1][..., np.array([1, 0, 3, 2])]))
    assert_close(3.5 + 5.5 * copy.action, -(3.5 + 5.5 * real.action), atol=1e-5)  # from -2 to 9
    assert_same_bits((copy.advantage, copy.target), (real.advantage, real.target))


class Guess:
    """One step, with no reward. The actor sees half of a number that the teacher sees whole."""

    auto_reset = False

    def observation_space(self, params):
        return {"state": box(-1, 1, (1,)), "privileged": box(-1, 1, (1,))}

    def action_space(self, params):
        return box(-1.0, 1.0, (1,))

    def reset(self, key, params):
        number = jax.random.uniform(key, (1,), minval=-1)
        return {"state": number / 2, "privileged": number}, 0

    def step(self, key, state, action, params):
        return self.reset(key, params)[0], state, 0.0, True, False, {}


@pytest.mark.slow
def test_a_student_learns_a_privileged_teachers_mean_and_spread():
    config = tiny_config(Guess(), hidden_sizes=(), ent_coef=0.0, learning_rate=0.03)
    teacher = random_policy(config.replace(privileged_actor=True))
    teacher = teacher.replace(actions=teacher.actions.replace(low=-jnp.ones(1), high=jnp.ones(1)))
    config = config.replace(extensions=[Distill(teacher, advantage_coef=0.0)], total_timesteps=6400)
    state, metrics = jax.jit(make_train(config))(jax.random.key(0))
    student, number = make_trainer(config).policy(state), np.linspace(-1, 1, 5)[:, None]
    wanted = teacher.act({"state": number / 2, "privileged": number})
    assert np.ptp(wanted) > 0.1
    assert_close(student.act({"state": number / 2}), wanted, atol=1e-2)
    assert_close(*(x.params["actor"]["log_std"] for x in (student, teacher)), atol=1e-2)
    assert metrics["distill/kl"][-1] < 1e-3 < metrics["distill/kl"][0]


@pytest.mark.slow
def test_a_teacher_keeps_its_own_history_across_updates_and_advises_only_real_steps():
    teacher = random_policy(tiny_config(Probe(), obs_history=3, network="gru"))
    extensions = [Symmetry(lambda obs: -obs, lambda action: 1 - action), Distill(teacher)]
    config = tiny_config(Probe(), env_params={"clock": 1.0}, obs_history=2, extensions=extensions)
    _, _, out, ((_, batch),) = first_update(config)
    real = jax.tree.map(lambda x: x.reshape(8, 2, 4, *x.shape[1:])[:, 0], batch)
    carry = None
    for time in range(8):
        carry = teacher.initial_carry() if time % 5 == 0 else carry
        outputs = outputs_for(teacher, real.obs[0][time, :, 3:], carry)
        carry = outputs.carry
        assert_close(real.data["own"]["extensions.distill"].location[time], outputs.actor.location)
    assert_close(out.state.extensions.by_env["extensions.distill"], carry)
    assert batch.data["original"].reshape(8, 2, 4).mean((0, 2)).tolist() == [2, 0]


def test_mistakes_are_named():
    teacher = random_policy(tiny_config(Probe()))
    unmirrored = Symmetry(lambda obs: obs, lambda action: action)
    for settings, message in [
        ({"extensions": [Symmetry(lambda obs: obs[:2], abs)]}, r"mirror_obs\(obs\) must have"),
        ({"extensions": [Symmetry(abs, lambda x: x / 2)]}, r"mirror_action\(action\) is int32"),
        ({"extensions": [unmirrored], "network": "gru"}, "Use obs_history"),
        ({"extensions": [Distill(teacher)], "env": "CartPole-v1"}, "teacher_obs="),
        ({"extensions": [Distill(teacher)], "env": "Acrobot-v1"}, "the teacher has actions"),
        ({"recompute_advantages": True, "algorithm": "trpo"}, "is for PPO"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_trainer(tiny_config(settings.pop("env", Probe()), kernel="xla", **settings))
    with pytest.raises(ValueError, match="needs a Policy"):
        Distill("teacher.npz")


RECOMPUTING = tiny_config(
    Probe(),
    env_params={"clock": 1.0, "length": 4},
    recompute_advantages=True,
    update_epochs=3,
    learning_rate=0.05,
    normalize_reward=False,
    normalize_advantages=False,
)


def test_each_epochs_advantages_come_from_its_own_critic():
    class Doubled:
        def after_advantages(self, update):
            return {"advantage": 2 * update.advantage}

    trainer, state, _, epochs = first_update(RECOMPUTING.replace(extensions=[Doubled()]))
    assert len(epochs) == 3
    ended = np.broadcast_to(np.arange(8)[:, None] % 4 == 3, (8, 4))
    for params, batch in epochs:
        values = trainer.policy(state.replace(params=params)).value(batch.obs[0]).reshape(8, 4)
        advantages = gae(
            np.ones((8, 4)), values, np.roll(values, -1, 0), ended, False & ended, 0.99, 0.95
        )
        assert_close(batch.advantage, 2 * advantages.ravel(), atol=1e-5)
        assert_close(batch.target, (advantages + values).ravel(), atol=1e-5)
        assert_same_bits((batch.log_prob, batch.value), (epochs[0][1].log_prob, epochs[0][1].value))
    assert np.abs(epochs[0][1].advantage - epochs[2][1].advantage).max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("target_kl", [None, 1e-3])
def test_with_a_fixed_critic_recomputing_changes_nothing(kernel, target_kl):
    config = RECOMPUTING.replace(vf_coef=0.0, target_kl=target_kl, kernel=kernel, update_epochs=6)
    fresh, once = (
        jax.jit(make_train(config.replace(recompute_advantages=x)))(jax.random.key(0))
        for x in (True, False)
    )
    assert_close(fresh.state.params, once.state.params, atol=1e-5)
    assert_close(fresh.metrics, once.metrics, atol=1e-5)
    assert (fresh.state.opt_state.steps == 4 * 12) == (target_kl is None)
