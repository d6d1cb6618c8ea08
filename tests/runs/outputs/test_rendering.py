import os
import subprocess
import sys
from ctypes.util import find_library

import jax
import numpy as np
import pytest

from purejaxppo.envs import make_env
from purejaxppo.envs.drawing import drawer_for
from tests.helpers import keys, pick


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Pendulum-v1", "Catch-bsuite", "jumanji/Snake-v1", "navix/Navix-Empty-Random-5x5-v0"]
)
def test_different_states_give_different_pictures(name):
    env = make_env(name)
    params = env.params(None)
    states = jax.jit(env.reset)(keys(3), params).state
    frames = np.array([*drawer_for(env.env)[0]([pick(states, i) for i in range(3)], params)])
    assert (frames.ndim, frames.dtype) == (4, np.uint8)
    assert (frames != frames[0]).any()


def test_an_environment_that_cannot_be_drawn_says_how_one_can():
    with pytest.raises(ValueError, match=r"MemoryChain-bsuite can't be drawn.*render\(state"):
        drawer_for(make_env("MemoryChain-bsuite").env)


@pytest.mark.parametrize(
    "name",
    [
        "jaxmarl/overcooked",
        "jaxmarl/MPE_simple_spread_v3",
        "xminigrid/MiniGrid-DoorKey-8x8",
        "pgx/2048",
    ],
)
@pytest.mark.slow
def test_so_do_those_of_teams_games_and_xminigrid(name):
    env = make_env(name)
    states = jax.jit(env.reset)(keys(6 * env.agents), params := env.params(None)).state
    frames = np.array([*drawer_for(env.env)[0]([pick(states, i) for i in range(6)], params)])
    assert frames.ndim == 4
    assert (frames != frames[0]).any()


@pytest.mark.parametrize("name", ["brax/inverted_pendulum", "playground/CartpoleSwingup"])
@pytest.mark.slow
def test_mujoco_draws_or_says_what_to_install(name):
    """It chooses its OpenGL when it is imported, so this needs a process of its own."""
    script = f"""
import jax, numpy
from purejaxppo.envs import make_env
from purejaxppo.envs.drawing import drawer_for
env = make_env({name!r})
state = jax.jit(env.env.reset)(jax.random.key(0), env.params(None))[1]
print(numpy.ptp(next(drawer_for(env.env)[0]([state], None))))
"""
    library = "osmesa" if find_library("OSMesa") else "disable"
    command, variables = [sys.executable, "-c", script], os.environ | {"MUJOCO_GL": library}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    if library == "osmesa":
        assert int(result.stdout) > 50, result.stderr
    else:
        assert "apt install libosmesa6" in result.stderr
