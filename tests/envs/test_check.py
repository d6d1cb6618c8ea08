import jax
import jax.numpy as jnp
import pytest

from purejaxppo import make_train, make_trainer
from purejaxppo.envs import make_env
from purejaxppo.envs.protocol import Environment
from tests.helpers import all_finite, assert_close, tiny_config
from tests.probes import Probe, box, discrete

STEP_RESULT = ("obs", "state", "reward", "terminated", "truncated", "info")


def probe_with(**methods):
    return type("Mine", (Probe,), methods)()


def step_returning(**edits):
    def step(self, *args):
        result = dict(zip(STEP_RESULT, Probe.step(self, *args), strict=True))
        return tuple(edits.get(name, lambda x: x)(value) for name, value in result.items())

    return probe_with(step=step)


def masked(mask_space, **methods):
    def observe(*args):
        return {"x": Probe.observe(*args), "action_mask": jnp.ones(2, bool)}

    spaces = {"x": box(0, 1, (3,))} | ({"action_mask": mask_space} if mask_space else {})
    return probe_with(observe=observe, observation_space=lambda *_: spaces, **methods)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (probe_with(reset=None), "Mine.*no reset method"),
        (probe_with(reset=lambda self, key: 0), r"reset\(key, params\) raised TypeError"),
        (probe_with(step=lambda *args: Probe.step(*args)[:4]), "returned 4 values"),
        (probe_with(observation_space=lambda *_: box(0, 1, (7,))), r"\(3,\).*\(7,\)"),
        (probe_with(action_space=lambda *_: "left"), "must be Discrete, Box, or a Dict or Tuple"),
        (probe_with(action_space=lambda *_: (discrete(2), {"a": "left"})), "or Tuple of them"),
        (probe_with(observation_space=lambda *_: {"a": {"b": 3}}), r"obs\['a'\]\['b'\] must be"),
        (probe_with(observation_space=lambda *_: {"x": discrete(2)}), r"obs\['x'\] .* is missing"),
        (probe_with(observation_space=lambda *_: {"privileged": discrete(2)}), "nothing for the"),
        (masked(box(0, 1, (3,))), "one entry for each action, 2, but has shape .3,."),
        (masked(box(0, 1, (2,)), action_space=lambda *_: box(0, 1, (2,))), "for discrete actions"),
        (masked({"b": box(0, 1, (1,)), "a": box(0, 1, (1,))}), "have no order"),
        (masked(box(0, 1, (3, 2)), action_space=lambda *_: [discrete(3)] * 2), r"3 \+ 3.*\(3, 2\)"),
        (masked(None), r"obs\['action_mask'\] from reset is not in observation_space"),
        (probe_with(action_space=lambda *_: box(1, 0, (2,))), "bounds.*empty"),
        (step_returning(reward=lambda r: jnp.ones(2)), "reward must be a scalar"),
        (step_returning(reward=lambda r: 1 if r > 0 else 0), "step.*TracerBoolConversionError"),
        (step_returning(state=tuple), "same kind of state"),
        (step_returning(state=lambda s: s._replace(cue=jnp.ones(2))), r"state\.cue has shape"),
        (step_returning(info=lambda _: None), "info must be a dict"),
        (step_returning(info=lambda _: {}), "final_observation.*auto_reset = False"),
    ],
)
def test_a_broken_environment_is_refused_when_the_trainer_is_built(env, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(tiny_config(env))


def test_only_box_actions_can_be_squashed():
    with pytest.raises(ValueError, match="squash_actions=True is for Box"):
        make_trainer(tiny_config(Probe(), squash_actions=True))


@pytest.mark.slow
def test_no_final_observation_is_needed_without_the_bootstrap():
    train = make_train(tiny_config(step_returning(info=lambda _: {}), bootstrap_truncation=False))
    with_it = make_train(tiny_config(Probe(), bootstrap_truncation=False))
    cut_off = None, {"terminates": False, "clock": 1.0}
    assert_close(*(jax.jit(x)(jax.random.key(0), *cut_off).metrics for x in (train, with_it)))


@pytest.mark.slow
def test_an_environment_may_need_jaxs_own_kind_of_key():
    def step(self, key, *args):
        obs, state, _, *rest = Probe.step(self, key, *args)
        return obs, state, jax.random.poisson(key, 3.0), *rest

    out = jax.jit(make_train(tiny_config(probe_with(step=step))))(jax.random.key(0))
    assert all_finite(out.state.params)
    assert out.metrics["episode_return"].mean() == pytest.approx(5 * 3, abs=3)


def test_a_key_kept_in_the_state_is_of_the_standard_kind():
    def reset(self, key, params):
        obs, state = Probe().reset(key, params)
        return obs, (state, key)

    def step(self, key, state, action, params):
        obs, state, *rest = Probe().step(state[1], state[0], action, params)
        return obs, (state, key), *rest

    key = jax.random.key(0)
    out = jax.eval_shape(make_train(tiny_config(probe_with(reset=reset, step=step))), key)
    assert out.state.envs.state[1].dtype == key.dtype


class Falling:
    """Euler steps from integer zeros. Its final observation means nothing until an episode ends."""

    def __init__(self, pull):
        self.default_params = {"pull": pull}

    def observation_space(self, params):
        return box(0, 1, (1,))

    def action_space(self, params):
        return discrete(2)

    def reset(self, key, params):
        return jnp.ones(1), (0, 0)

    def step(self, key, state, action, params):
        position, speed = state
        info = {"final_observation": jnp.full(1, jnp.nan)}
        return jnp.ones(1), (position + speed, speed + params["pull"]), 1.0, False, False, info


@pytest.mark.slow
@pytest.mark.parametrize(("default", "given"), [(0.25, None), (1, {"pull": 0.25})])
def test_a_state_that_turns_to_floats_keeps_its_fractions(default, given):
    out = jax.jit(make_train(tiny_config(Falling(default))))(jax.random.key(0), None, given)
    assert out.state.envs.state[0].tolist() == [0.25 * sum(range(32))] * 4
    assert not out.metrics["skipped_steps"].any(), "it read a final observation too early"


def test_params_that_change_the_states_dtype_mid_run_are_refused():
    trainer = make_trainer(tiny_config(Falling(1)))
    state = jax.eval_shape(trainer.init, jax.random.key(0)).replace(env_params={"pull": 0.25})
    with pytest.raises(ValueError, match=r"state\[1\] is int32, but a step makes it float32"):
        jax.eval_shape(lambda state: trainer.run(state, 1), state)


def test_a_method_that_shares_a_name_with_an_adapters_is_not_called():
    env = make_env(probe_with(draw=lambda self, deck: deck[0], is_game=True)).env
    assert (env.draw, env.is_game) == (None, False)


def test_an_environment_may_subclass_the_protocol():
    class Declared(Probe, Environment):
        pass

    config = tiny_config(Declared())
    assert jax.eval_shape(make_train(config), jax.random.key(0)).metrics["entropy"].shape == (4,)
