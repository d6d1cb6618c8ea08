import jax
import numpy as np
import pytest

from purejaxppo.envs import make_env
from purejaxppo.envs.drawing import drawer_for
from tests.helpers import keys, pick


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
