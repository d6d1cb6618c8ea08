"""Pictures of an episode, for `purejaxppo render`."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from purejaxppo.core.types import PyTree
from purejaxppo.envs.protocol import Draw, Environment
from purejaxppo.util.extras import from_extra


def drawer_for(env: Environment) -> tuple[Draw, float]:
    """Return a function `(states, params) -> images`, and the frames per second to show them at.

    Raises:
        ValueError: If the environment has neither `draw` nor `render`.
    """
    if env.draw is None and env.render is None:
        raise ValueError(
            f"{env.name} can't be drawn. A custom environment can, if it has a method "
            "render(state, params) that returns an image."
        )
    return partial(_images, env), env.frames_per_second


def import_pygame() -> None:
    """Import pygame for use without a screen, or raise an error that says how to install it."""
    for driver in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER"):  # or it complains at every frame
        os.environ.setdefault(driver, "dummy")
    from_extra("pygame", "render")


def _images(env: Any, states: Sequence[PyTree], params: PyTree) -> Iterator[Any]:
    """Yield an image of each state. A Matplotlib figure is converted, and closed after use."""
    if env.draw is not None:
        picture = None
        for picture in env.draw(states, params):
            yield _pixels(picture)
        _close(picture)
        return
    for state in states:
        drawn = env.render(state, params)
        picture = drawn[0] if isinstance(drawn, tuple) else drawn  # gymnax gives `(figure, axes)`
        image = _pixels(picture)
        _close(picture)
        yield image


def _pixels(picture: Any) -> Any:
    if not hasattr(picture, "canvas"):  # it is an image already
        return picture
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(picture)
    canvas.draw()
    return np.array(canvas.buffer_rgba())


def _close(picture: Any) -> None:
    if hasattr(picture, "canvas"):
        from matplotlib import pyplot

        pyplot.close(picture)
