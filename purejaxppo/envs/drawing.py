"""Pictures of an environment's states, by whichever means it has."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np

from purejaxppo.core.types import PyTree
from purejaxppo.envs.randomized import Randomized
from purejaxppo.envs.suites.physics import PhysicsAdapter
from purejaxppo.envs.teams import Team
from purejaxppo.util.extras import from_extra

Draw = Callable[[Sequence[PyTree], PyTree], Iterable[Any]]  # from states and params to images

_CLASSIC_CONTROL = "gymnax.environments.classic_control."
_ANIMATED = ("Catch-bsuite", "Pong-misc", "PointRobot-misc", "MetaMaze-misc", "FourRooms-misc")


def drawer_for(env: Any) -> tuple[Draw, float]:
    """Return how to draw an episode, and its frames per second, or raise `ValueError`."""
    if isinstance(env, Randomized):
        draw, rate = drawer_for(env.wrapped)
        return lambda xs, params: draw([x.inner for x in xs], env.params_of(xs[0], params)), rate
    env = getattr(env, "wrapped", env)
    name = getattr(env, "name", type(env).__name__)
    if type(env).__module__.startswith(_CLASSIC_CONTROL):
        import_pygame()
        from gymnax.visualize.vis_gym import render_gym_frame

        return partial(_each, partial(render_gym_frame, name)), 25
    if type(env).__module__.startswith("gymnax.") and (name in _ANIMATED or "MinAtar" in name):
        return partial(_by_gymnax, env), 10
    if isinstance(env, PhysicsAdapter | Team):
        return partial(_by_suite, env), getattr(env, "frames_per_second", 10)
    if not callable(getattr(env, "render", None)):
        raise ValueError(
            f"{name} can't be drawn. An environment of your own can, if it has a method "
            "render(state, params) that returns an image."
        )
    return partial(_each, env.render), 10


def import_pygame() -> None:
    for driver in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER"):  # or it complains at every frame
        os.environ.setdefault(driver, "dummy")
    from_extra("pygame", "render")


def _each(render: Callable[..., Any], states: Sequence[PyTree], params: PyTree) -> Iterator[Any]:
    for state in states:
        drawn = render(state, params)
        figure = drawn[0] if isinstance(drawn, tuple) else drawn  # gymnax returns `fig, ax`
        if hasattr(figure, "canvas"):
            drawn = _pixels(figure)
            _close(figure)
        yield drawn


def _by_suite(env: Any, states: Sequence[PyTree], params: PyTree) -> Iterator[np.ndarray]:
    """Its `draw` gives images, or one figure that it changes for each."""
    with redirect_stdout(sys.stderr):
        frames = env.draw(list(states))
    for frame in frames:
        yield _pixels(frame) if hasattr(frame, "canvas") else frame
    if hasattr(frame, "canvas"):
        _close(frame)


def _by_gymnax(env: Any, states: Sequence[PyTree], params: PyTree) -> Iterator[np.ndarray]:
    from gymnax.visualize import Visualizer

    visualizer = Visualizer(env, params, states)
    visualizer.init()
    for frame in range(len(states)):
        visualizer.update(frame)
        yield _pixels(visualizer.fig)
    _close(visualizer.fig)


def _pixels(figure: Any) -> np.ndarray:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())


def _close(figure: Any) -> None:
    from matplotlib import pyplot

    pyplot.close(figure)
