"""One episode of a run's agent, as a GIF."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from purejaxppo.config import checks
from purejaxppo.core.carries import repeated
from purejaxppo.core.types import EnvBatch, PyTree, TrainState
from purejaxppo.envs.check import resets_itself
from purejaxppo.envs.drawing import drawer_for
from purejaxppo.loop.acting import act_and_step, act_with
from purejaxppo.runs.store.agents import GivenConfig, open_agent, seed_keys, unused_key
from purejaxppo.runs.store.folder import open_run
from purejaxppo.train import Trainer
from purejaxppo.util.storage import PathLike, replacing

_SMALLEST_SIDE = 256  # grids are enlarged to about this many pixels


def render(
    run: PathLike,
    out: PathLike | None = None,
    *,
    seed_index: int = 0,
    greedy: bool = True,
    max_steps: int = 500,
    best: bool = False,
    config: GivenConfig = None,
) -> Path:
    """Draw one agent's episode as a GIF, and return its path.

    Args:
        run: The run's folder.
        out: The `.gif` file. By default it is in that folder.
        seed_index: Whose episode, from 0.
        greedy: Whether to take the likeliest actions.
        max_steps: Where the episode is cut off.
        best: Whether to take the policy with the best `eval_return`, and not the last.
        config: Your own objects, as for `load`.

    Examples:
        >>> print(runs.render("runs/a", max_steps=5))
        runs/a/seed-0.gif
    """
    folder, max_steps = open_run(run), checks.count("max_steps", max_steps)
    path = folder.path / f"seed-{seed_index}{'-best' * best}.gif" if out is None else Path(out)
    if path.suffix.lower() != ".gif":
        raise ValueError(f"out={str(out)!r} must end in .gif.")
    trainer, state = open_agent(folder, seed_index, config, best)
    draw, frames_per_second = drawer_for(trainer._env.env)
    env_states = _play(trainer, state, unused_key(seed_keys(folder)[seed_index]), greedy, max_steps)
    first, *rest = map(_as_image, draw(env_states, state.env_params))
    with replacing(path) as file:
        duration = 1000 / frames_per_second
        first.save(file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
    return path


def _play(
    trainer: Trainer, state: TrainState, key: jax.Array, greedy: bool, max_steps: int
) -> list[PyTree]:
    """Return the environment's state at each step of one episode."""
    env, policy = trainer._env, trainer.policy(state)

    @jax.jit
    def step(envs: EnvBatch, carry: PyTree, key: jax.Array) -> tuple[EnvBatch, PyTree, jax.Array]:
        action_key, env_key = jax.random.split(key)
        noise = 0.0 if greedy else policy.actions.noise(action_key, (1,))
        envs, decision, outcome = act_and_step(
            act_with(policy), env, state.env_params, envs, carry, noise, env_key[None]
        )
        return envs, decision.carry, outcome.ended[0]

    reset_key, *step_keys = jax.random.split(key, max_steps + 1)
    envs = jax.jit(env.reset)(reset_key[None], state.env_params)
    carry, visited = repeated(policy.initial_carry(), 1), [envs.state]
    for step_key in step_keys:
        envs, carry, ended = step(envs, carry, step_key)
        if not (ended and resets_itself(env.env)):  # or it is the next episode's already
            visited.append(envs.state)
        if ended:
            break
    return [jax.tree.map(lambda x: x[0], env_state) for env_state in visited]


def _as_image(frame: Any) -> Image.Image:
    pixels = np.asarray(frame)
    if pixels.dtype != np.uint8:
        pixels = (255 * np.clip(pixels, 0, 1)).astype(np.uint8)
    if pixels.ndim != 2 and pixels.shape[2:] not in ((3,), (4,)):
        raise ValueError(
            "render(state, params) must return an image of shape [height, width] or "
            f"[height, width, 3], but returned shape {pixels.shape}."
        )
    zoom = max(_SMALLEST_SIDE // max(pixels.shape[:2]), 1)
    return Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1)).convert("RGB")
