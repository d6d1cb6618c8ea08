"""One episode of a run's agent, as a GIF."""

import math
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from purejaxppo.agent.policy import Policy
from purejaxppo.config import checks
from purejaxppo.core.carries import repeated
from purejaxppo.core.types import EnvBatch, PyTree, TrainState
from purejaxppo.envs.drawing import drawer_for, import_pygame
from purejaxppo.envs.suites import by_name
from purejaxppo.loop.rollout import act_with
from purejaxppo.runs.store.agents import GivenConfig, open_agent, seed_keys, unused_key
from purejaxppo.runs.store.folder import open_run
from purejaxppo.train import Trainer
from purejaxppo.util.storage import PathLike, replacing

_MOST_FRAMES = 50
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
    episode = trainer, state, unused_key(seed_keys(folder)[seed_index]), greedy, max_steps
    if trainer.env.on_host:
        frames, frames_per_second = _play_on_host(*episode)
    else:
        draw, frames_per_second = drawer_for(trainer.env.env)
        # Viewers slow a GIF down if it has more than 50 frames in a second.
        every = math.ceil(frames_per_second / _MOST_FRAMES)
        frames = draw(_play(*episode)[::every], state.env_params)
        frames_per_second /= every
    first, *rest = map(_as_image, frames)
    with replacing(path) as file:
        duration = 1000 / frames_per_second
        first.save(file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
    return path


def _play(
    trainer: Trainer, state: TrainState, key: jax.Array, greedy: bool, max_steps: int
) -> list[PyTree]:
    """Return the environment's state at each step of one episode."""
    env, policy = trainer.env.for_evaluation(), trainer.policy(state)

    @jax.jit
    def step(envs: EnvBatch, carry: PyTree, key: jax.Array) -> tuple[EnvBatch, PyTree, jax.Array]:
        action_key, env_key = jax.random.split(key)
        noise = 0.0 if greedy else policy.actions.noise(action_key, (env.agents,))
        decision = act_with(policy)(envs.obs, carry, noise)
        keys = jnp.repeat(env_key[None], env.agents)
        envs, outcome = env.step(keys, envs, decision.env_action, state.env_params, restart=False)
        return envs, decision.carry, outcome.ended[0]

    reset_key, *step_keys = jax.random.split(key, max_steps + 1)
    envs = jax.jit(env.reset)(jnp.repeat(reset_key[None], env.agents), state.env_params)
    carry, visited = repeated(policy.initial_carry(), env.agents), [envs.state]
    for step_key in step_keys:
        envs, carry, ended = step(envs, carry, step_key)
        if not (ended and env.auto_reset):  # or it is the next episode's already
            visited.append(envs.state)
        if ended:
            break
    return [jax.tree.map(lambda x: x[0], env_state) for env_state in visited]


def _play_on_host(
    trainer: Trainer, state: TrainState, key: jax.Array, greedy: bool, max_steps: int
) -> tuple[Iterable[Any], float]:
    """Return the frames of one episode in a Gymnasium environment, and their rate."""
    adapter: Any = trainer.env.env  # a GymnasiumAdapter
    config = trainer.config
    policy = trainer.policy(state).replace(action_array=None)  # the adapter takes the parts
    import_pygame()
    is_registered = isinstance(config.env, str) and config.env.lower().startswith("gymnasium/")
    kwargs = {**(config.env_kwargs or {}), "render_mode": "rgb_array"}
    with closing(by_name(config.env, kwargs) if is_registered else adapter.make()) as env:
        if env.render_mode != "rgb_array":
            raise ValueError(f"To draw {adapter.name}, make it with render_mode='rgb_array'.")
        obs, carry = adapter.reset(env, int(jax.random.bits(key)))[0], policy.initial_carry()
        frames, step = [env.render()], jax.jit(Policy.step)
        for step_key in jax.random.split(key, max_steps):
            action, carry = step(policy, obs, carry, None if greedy else step_key)
            (own,) = adapter.split_actions(jax.tree.map(lambda x: np.asarray(x)[None], action))
            obs, _, terminated, truncated, _ = adapter.step(env, own)
            frames.append(env.render())
            if terminated or truncated:
                break
        return frames, min(env.metadata.get("render_fps", 25), _MOST_FRAMES)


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
