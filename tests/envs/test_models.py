"""The fields of a simulator's model by name, on a falling ball whose answers are known."""

import json
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import dm_control_suite, wrapper
from mujoco_playground._src import mjx_env

from benchmarks.meshes import stand_in_meshes
from purejaxppo import (
    Config,
    Range,
    Scale,
    load_checkpoint,
    make_train,
    make_trainer,
    preset,
    runs,
    save_checkpoint,
)
from purejaxppo.envs import env_of
from purejaxppo.envs.suites.compiled import with_derived_fields
from tests.helpers import assert_close, assert_same_bits, keys, pick, tiny_config

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Brax System")]

XML = """
<mujoco>
  <option timestep="0.1" gravity="0 0 -10"><flag contact="disable"/></option>
  <worldbody>
    <body name="ball"><joint name="z" type="slide"/><geom size="0.1" mass="2"/></body>
  </worldbody>
  <sensor><subtreelinvel body="ball"/></sensor>
  <actuator><motor joint="z"/></actuator>
</mujoco>
"""


def ball_config():
    return config_dict.create(ctrl_dt=0.1, sim_dt=0.1, episode_length=4, impl="jax")


class Ball(mjx_env.MjxEnv):
    """A force of 4 N holds it up. The reward is its change of speed, `0.1 * (g + 4 / mass)`."""

    xml_path, action_size = "", 1
    mj_model = property(lambda self: self._compiled)
    mjx_model = property(lambda self: self._model)  # not the attribute that Playground's tasks have

    def __init__(self, config=None, config_overrides=None):
        super().__init__(config or ball_config(), config_overrides)
        self._compiled = mujoco.MjModel.from_xml_string(XML)
        self._model = mjx.put_model(self._compiled, impl=self._config.impl)

    def reset(self, rng):
        data = mjx_env.make_data(self.mj_model, impl=self._config.impl, naconmax=8, njmax=8)
        metrics = dict.fromkeys(("reward/fall", "reward/effort", "height"), 0.0)
        return mjx_env.State(data, data.qvel, 0.0, 0.0, metrics, {"rng": rng})

    def step(self, state, action):
        data = mjx_env.step(self.mjx_model, state.data, self.force(action), 1)
        reward = (data.qvel - state.data.qvel)[0]
        metrics = {"reward/fall": reward, "reward/effort": 3.0, "height": data.qpos[0]}
        return state.replace(data=data, obs=data.qvel, reward=reward, metrics=metrics)

    def force(self, action):
        return jnp.full(1, 4.0)


def episode_return(gravity=-10.0, mass=2.0):
    return 4 * 0.1 * (gravity + 4 / np.asarray(mass))


def down(gravity):
    return {"opt.gravity": [0, 0, gravity]}


def ball(**changes):
    return tiny_config(changes.pop("env", None) or Ball(), kernel="xla", **changes)


def returns(config, env_params=None, count=64):
    trainer = make_trainer(config)
    evaluate = partial(trainer.evaluate, num_episodes=count, env_params=env_params)
    return jax.jit(lambda key: evaluate(trainer.init(key), key).returns)(jax.random.key(0))


def heavier(model, rng):
    mass = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, minval=1, maxval=2))(rng)
    axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": mass}), axes


def test_a_field_holds_from_the_config_a_call_and_an_evaluation(tmp_path):
    config = ball(env_params=down(-3), env=lambda: wrapper.Wrapper(Ball()))
    masses = jnp.array([[0, 1.0], [0, 8.0]])
    out = jax.jit(jax.vmap(make_train(config)))(keys(2), None, {"body_mass": masses})
    assert_close(out.metrics["episode_return"][:, -1], episode_return(-3, [1, 8]))
    assert_close(returns(config, {"Body_Mass": [0, 4]}), episode_return(-3, 4))

    # The state has a field that the config doesn't name, and another config changes a second.
    save_checkpoint(tmp_path / "state", config, out.state)
    assert_same_bits(load_checkpoint(tmp_path / "state", config)[1], out.state)
    trainer = make_trainer(config.replace(env_params=None, anneal_lr=False))
    later = jax.jit(partial(trainer.run, num_updates=1))(pick(out.state, 1))
    assert_close(later.metrics["episode_return"], episode_return(-10, 8))
    runs.save(config, out, tmp_path / "run")
    by_seed = json.loads((tmp_path / "run/config.json").read_text())["by_seed"]
    assert list(by_seed) == ["env_params.body_mass"]


@pytest.mark.parametrize("hook", ["before_update", "after_update"])
def test_a_curriculum_may_name_any_field(hook, tmp_path):
    def harder(_, update):
        return {"env_params": {"opt.gravity": 2 * update.env_params["opt.gravity"]}}

    config = ball(extensions=[type("Harder", (), {hook: harder})()])
    out = jax.jit(make_train(config))(jax.random.key(0))
    gravity = np.full(4, -20) if hook == "before_update" else np.array([-10, -20, -40, -80])
    assert_close(out.metrics["episode_return"], episode_return(gravity))
    runs.save(config, out, tmp_path)
    assert runs.export(tmp_path, format="npz", config={"env": Ball()}).exists()


@pytest.mark.parametrize(
    ("randomize", "own_mass"),
    [
        ({"body_mass": Range(4, 8)}, None),
        ({"body_mass": "scale:1:2"}, 4),
        (heavier, 4),
        (lambda key, x: {"body_mass": x.body_mass * (1 + jax.random.uniform(key))}, 4),
    ],
    ids=["range", "scale", "playground's form", "our form"],
)
def test_each_way_to_randomise_draws_for_each_episode(randomize, own_mass):
    env_params = down(0) | ({"body_mass": [0, own_mass]} if own_mass else {})
    config = ball(randomize=randomize, env_params=env_params, privileged_critic=True)
    masses = np.sort(episode_return(0, 1) / returns(config, count=512))
    assert np.abs(masses - np.linspace(4, 8, 512)).max() < 0.3
    assert_close(returns(config, {"body_mass": [0, 16]}), episode_return(0, 16))


def test_the_critic_sees_a_scales_factor():
    env = env_of(ball(randomize={"body_mass": Scale(1, 3)}, privileged_critic=True))
    first = jax.jit(env.reset)(keys(8), env.params(None))
    shown = env.observations.unflatten(first.obs)["privileged"]["drawn"]
    assert_close(
        shown, first.state.drawn["body_mass"] * np.array([0, 0.5]) - np.array([0, 2]), atol=1e-5
    )
    evaluated, heavy = env.for_evaluation({"body_mass": [0, 5]}), env.params({"body_mass": [0, 5]})
    first = jax.jit(evaluated.reset)(keys(1), heavy)
    assert_close(env.observations.unflatten(first.obs)["privileged"]["drawn"], np.array([[0, 0.5]]))


def test_the_masses_of_subtrees_follow_the_bodies_as_in_mujoco():
    def compiled(a, b, c, d):
        body = '<body><joint/><geom size="0.1" mass="{}"/>'
        tree = f"{body}{body}{body}</body></body>{body}</body></body>".format(a, b, c, d)
        return mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{tree}</worldbody></mujoco>")

    model, expected = mjx.put_model(compiled(1, 1, 1, 1), impl="jax"), compiled(1, 2, 4, 8)
    fields = with_derived_fields(model, {"body_mass": expected.body_mass})
    assert fields["body_subtreemass"].tolist() == expected.body_subtreemass.tolist()


@pytest.mark.parametrize("impl", ["jax", "warp"])
def test_a_heavier_body_has_the_same_speed_by_its_sensor(impl):
    class Sensed(Ball):
        def step(self, state, action):
            after = super().step(state.replace(data=state.data.replace(qvel=jnp.ones(1))), action)
            return after.replace(reward=after.data.sensordata[2])

    config = ball(env=Sensed(config_overrides={"impl": impl}), env_params={"body_mass": [0, 6]})
    assert_close(returns(config, count=2), 4.0)
    for unused in {"opt.viscosity": 5.0}, {"body_gravcomp": [0, 1]}:
        with pytest.raises(ValueError, match="no effect"):
            env_of(config.replace(env_params=unused))


def test_a_sweep_over_a_field_gives_each_value_its_return(tmp_path):
    space = {"env_params.opt.gravity": [[0, 0, -1], [0, 0, -5]]}
    result = runs.sweep(ball(), space, tmp_path, seeds=1, fresh_seeds=0, num_episodes=2)
    assert [x.score for x in result.trials] == pytest.approx(list(map(episode_return, (-1, -5))))


def test_a_registered_task_is_found_and_its_reward_terms_are_logged(monkeypatch):
    for table in ("_envs", "_cfgs"):
        monkeypatch.setattr(dm_control_suite, table, dict(getattr(dm_control_suite, table)))
    dm_control_suite.register_environment("MyBall", Ball, ball_config)
    # Nobody has published settings for it, so it gets the untuned ones.
    assert preset("playground/myball") == Config(env="playground/MyBall", normalize_obs=True)
    config = ball(env="playground/MyBall", log_info=["reward/*:mean"])
    metrics = jax.jit(make_train(config))(jax.random.key(0)).metrics
    logged = {name: float(x[-1]) for name, x in metrics.items() if name.startswith("info/")}
    assert logged == pytest.approx({"info/reward/fall:mean": -0.8, "info/reward/effort:mean": 3})


def with_friction_loss(model, rng):
    losses = jax.vmap(lambda key: jax.random.uniform(key, (1,)))(rng)
    axes = jax.tree.map(lambda _: None, model).replace(dof_frictionloss=0)
    return model.replace(dof_frictionloss=losses), axes


def by_position(model, rng):
    after, axes = heavier(model, rng)
    return after.replace(body_mass=jnp.ones(2) * jnp.linspace(1, 2, len(rng))[:, None]), axes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_params": {"opt.gravty": [0, 0, 1]}}, "Did you mean 'opt.gravity'"),
        ({"randomize": {"bodymass": Scale(1, 2)}}, "Did you mean 'body_mass'"),
        ({"env_params": {"opt.gravity": -3.7}}, r"shape, \(3,\), but its shape is \(\)"),
        ({"env_params": {"body_mass": "heavy"}}, "must be numbers"),
        ({"env_params": {"dof_frictionloss": 0.1}}, "no effect.*switch it on"),
        ({"randomize": {"max_steps_in_episode": Scale(1, 2)}}, "give it a Range"),
        ({"randomize": {"body_mass": (1, 2)}, "env_params": {"body_mass": [0, 1]}}, "Keep one"),
        ({"env_params": {"body_mass": [0, -1]}}, "can't be negative"),
        ({"env_params": {"body_mass": [0, np.nan]}}, "NaN|finite"),
        ({"env_params": {"actuator_forcerange": [[-1, 1]]}}, "Row 0.*actuator_forcelimited is off"),
        ({"randomize": {"dof_damping": Scale(1, 2)}}, "is 0, so a Scale would have no effect"),
        ({"randomize": with_friction_loss}, "dof_frictionloss would have no effect"),
        ({"randomize": by_position}, "position"),
        ({"randomize": lambda model, rng: model.body_mas}, "as in Playground.*body_mas"),
        ({"log_info": ["rewards/*"]}, "matches none of.*reward/fall"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        env_of(ball(**settings))


@pytest.mark.parametrize(
    ("backend", "seconds", "read", "unread"),
    [("spring", 0.02, "gravity", "opt.gravity"), ("mjx", 0.04, "opt.gravity", "gravity")],
)
def test_brax_takes_the_field_that_its_back_end_reads(backend, seconds, read, unread):
    config = Config(env="brax/inverted_pendulum", env_kwargs={"backend": backend})
    with pytest.raises(ValueError, match=f"may read '{read}'"):
        env_of(config.replace(env_params={unread: [0, 0, 0]}))
    env = env_of(config)

    @jax.jit
    def cart_speed(gravity):
        params = env.params({read: gravity})
        after, _ = env.step(keys(1), env.reset(keys(1), params), jnp.zeros((1, 1)), params)
        return after.obs[0][0, 2]

    # Gravity along the rail speeds the cart up as in free fall, for the one step.
    gained = cart_speed(jnp.array([5.0, 0, 0])) - cart_speed(jnp.zeros(3))
    assert gained == pytest.approx(5 * seconds, rel=0.1)


def test_go1s_own_randomiser_draws_its_masses():
    with stand_in_meshes():
        env = env_of(preset("playground/Go1JoystickFlatTerrain"))
    drawn = jax.jit(lambda keys: env.reset(keys, env.params(None)).state.drawn)(keys(16))
    factors = drawn["body_mass"][:, 2:] / env.default_params.body_mass[2:]
    assert 0.9 <= factors.min() < 0.92 < 1.08 < factors.max() <= 1.1


def test_warp_gives_the_same_returns_for_each_seed_and_resumes(tmp_path):
    config = ball(
        env=partial(Ball, config_overrides={"impl": "warp"}),
        randomize={"actuator_gear": Scale(0.5, 2)},
    )
    gravities = {"opt.gravity": jnp.array([[0, 0, -1.0], [0, 0, -5.0]])}
    warp, plain = (
        jax.jit(jax.vmap(make_train(x)))(keys(2), None, gravities)
        for x in (config, config.replace(env=Ball()))
    )
    assert_close(warp.metrics["episode_return"], plain.metrics["episode_return"], atol=1e-5)
    assert (warp.metrics["episode_length"] == 4).all()
    save_checkpoint(tmp_path, config, warp.state)
    run = jax.jit(
        jax.vmap(partial(make_trainer(config.replace(anneal_lr=False)).run, num_updates=1))
    )
    assert_same_bits(run(load_checkpoint(tmp_path, config)[1]), run(warp.state))


DRIVER = """
import sys, mujoco, numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
model = mujoco.MjModel.from_xml_string(sys.argv[2])
data, late = mujoco.MjData(model), np.zeros(1)
carry = np.zeros((1, session.get_inputs()[1].shape[1]), "f")
for _ in range(20):
    action, carry = session.run(None, {"obs": data.qvel[None].astype("f"), "carry": carry})
    data.ctrl, late = 40 * late, action[0]
    mujoco.mj_step(model, data)
assert "jax" not in sys.modules
print(data.qvel[0])
"""


def test_plain_mujoco_under_the_onnx_file_earns_what_evaluate_does(tmp_path):
    class Driven(Ball):
        def force(self, action):
            return 40 * action

    settings = {"obs_history": 3, "obs_noise": 0.1, "action_delay": 1, "normalize_obs": True}
    config = ball(env=Driven(), env_params={"max_steps_in_episode": 20}, **settings)
    config = config.replace(learning_rate=0.05, squash_actions=True)
    trainer, state = make_trainer(config), jax.jit(make_train(config))(jax.random.key(0)).state
    trainer.policy(state).export(tmp_path / "ball.onnx")
    command = [sys.executable, "-c", DRIVER, tmp_path / "ball.onnx", XML]
    expected = trainer.evaluate(state, jax.random.key(0), 1).returns[0]
    assert abs(expected - 20 * 0.1 * -10) > 1  # so the policy does something
    assert float(subprocess.check_output(command)) == pytest.approx(float(expected), abs=1e-3)
