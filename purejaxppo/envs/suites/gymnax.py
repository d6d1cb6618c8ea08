"""gymnax. Its interface is the native one, so `native.py` has its adapter."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from purejaxppo.core.types import PyTree
from purejaxppo.envs.drawing import import_pygame
from purejaxppo.envs.protocol import Draw, Environment, Traits
from purejaxppo.util.extras import imported_when_used

# These two take longer to import than JAX does, and gymnax needs them only to draw.
with imported_when_used("matplotlib.pyplot", "seaborn"):
    import gymnax

# gymnax flags every time limit as a truncation, but in these tasks the limit is the real end.
_ENDING_AT_LIMIT = (
    gymnax.environments.BernoulliBandit,
    gymnax.environments.GaussianBandit,
    gymnax.environments.DiscountingChain,
    gymnax.environments.MetaMaze,
    gymnax.environments.PointRobot,
    gymnax.environments.MinFreeway,
)
# gymnax's `Visualizer` can draw these, and MinAtar.
_ANIMATED = ("Catch-bsuite", "Pong-misc", "PointRobot-misc", "MetaMaze-misc", "FourRooms-misc")


def names() -> list[str]:
    return list(gymnax.registered_envs)


def build(name: str, **kwargs: Any) -> Any:
    return gymnax.make(name, **kwargs)[0]


def traits(env: Any) -> Traits:
    is_minatar = type(env).__module__.startswith("gymnax.environments.minatar.")
    return Traits(ends_at_limit=isinstance(env, _ENDING_AT_LIMIT), has_binary_obs=is_minatar)


def drawer(env: Any, name: str) -> tuple[Draw | None, float]:
    """Return `draw`, if gymnax can draw this environment, and `frames_per_second`."""
    if type(env).__module__.startswith("gymnax.environments.classic_control."):
        return partial(_draw_with_gymnasium, name), 25
    is_animated = name in _ANIMATED or "MinAtar" in name
    return partial(_animate, env) if is_animated else None, Environment.frames_per_second


def _draw_with_gymnasium(name: str, states: Sequence[PyTree], params: PyTree) -> Iterator[Any]:
    import_pygame()
    from gymnax.visualize.vis_gym import render_gym_frame

    return (render_gym_frame(name, state, params) for state in states)


def _animate(env: Any, states: Sequence[PyTree], params: PyTree) -> Iterator[Any]:
    from gymnax.visualize import Visualizer

    visualizer = Visualizer(env, params, states)
    visualizer.init()
    for frame in range(len(states)):
        visualizer.update(frame)
        yield visualizer.fig
