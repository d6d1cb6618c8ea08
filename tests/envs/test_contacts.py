"""Fields of a model that move or resize what touches, against MuJoCo on an XML that says so."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground._src import mjx_env

from purejaxppo import Config
from purejaxppo.envs import env_of
from purejaxppo.envs.suites.compiled import with_derived_fields
from tests.helpers import assert_close, keys

pytestmark = pytest.mark.slow

STEPS = 40
FIELDS = ("body_pos", "body_quat", "geom_pos", "geom_quat", "geom_size")


def scene(floor=0.0, slope=0, table=-1.0, tilt=0, radius=0.1):
    """Compile a ball above a floor, and a table that is out of its way unless it is raised."""
    return mujoco.MjModel.from_xml_string(f"""
    <mujoco>
      <option timestep="0.01" iterations="8" ls_iterations="8"/>
      <worldbody>
        <geom type="plane" size="5 5 0.1" pos="0 0 {floor}" euler="0 {slope} 0"/>
        <body pos="0 0 {table}" euler="0 {tilt} 0"><geom type="box" size="1 1 0.1"/></body>
        <body pos="0 0 0.3">
          <joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/>
          <geom size="{radius}" mass="1"/>
        </body>
      </worldbody>
    </mujoco>""")


class Drop(mjx_env.MjxEnv):
    """It observes where the ball is, and the heights of all three geoms."""

    xml_path, action_size = "", 1
    mj_model = property(lambda self: self._compiled)
    mjx_model = property(lambda self: self._model)

    def __init__(self, impl):
        super().__init__(config_dict.create(ctrl_dt=0.01, sim_dt=0.01, impl=impl))
        self._compiled = scene()
        self._model = mjx.put_model(self._compiled, impl=impl)

    def reset(self, rng):
        data = mjx_env.make_data(self.mj_model, impl=self._config.impl, naconmax=64, njmax=32)
        data = mjx.forward(self.mjx_model, data)
        return mjx_env.State(data, self.observe(data), 0.0, 0.0, {}, {})

    def step(self, state, action):
        data = mjx.step(self.mjx_model, state.data)
        return state.replace(data=data, obs=self.observe(data))

    def observe(self, data):
        return jnp.concatenate([data.qpos, data.geom_xpos[:, 2]])


def first_and_last_in_mujoco(model):
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    first = np.concatenate([data.qpos, data.geom_xpos[:, 2]])
    mujoco.mj_step(model, data, STEPS)
    return first, np.concatenate([data.qpos, data.geom_xpos[:, 2]])


@pytest.mark.parametrize("impl", ["jax", "warp"])
def test_a_moved_floor_or_table_and_a_larger_ball_act_as_in_mujoco(impl):
    env = env_of(Config(env=Drop(impl)))

    @jax.jit
    def first_and_last(fields):
        params = env.params(fields)
        first = env.reset(keys(2), params)
        last = jax.lax.fori_loop(
            0, STEPS, lambda _, x: env.step(keys(2), x, jnp.zeros((2, 1)), params)[0], first
        )
        return first.obs[0][1], last.obs[0][1]

    _, unchanged = first_and_last_in_mujoco(scene())
    for model in scene(floor=0.1), scene(slope=60), scene(table=0, tilt=10), scene(radius=0.2):
        expected = first_and_last_in_mujoco(model)
        assert np.abs(expected[1] - unchanged)[:2].max() > 0.02
        got = first_and_last({name: getattr(model, name) for name in FIELDS})
        assert_close(got, expected, atol=2e-3)


def test_the_bounds_of_each_shape_follow_its_size_as_in_mujoco():
    def compiled(size):
        kinds = ("plane", "sphere", "capsule", "ellipsoid", "cylinder", "box")
        geoms = "".join(f'<geom type="{kind}" size="{size}"/>' for kind in kinds)
        return mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{geoms}</worldbody></mujoco>")

    model, expected = mjx.put_model(compiled("1 1 1"), impl="jax"), compiled("2 5 3")
    fields = with_derived_fields(model, {"geom_size": jnp.asarray(expected.geom_size)})
    assert_close(fields["geom_rbound"], expected.geom_rbound)
    assert_close(fields["geom_aabb"].reshape(-1, 6), expected.geom_aabb)
