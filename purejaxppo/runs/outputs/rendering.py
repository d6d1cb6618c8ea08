"""Drawing one episode of a run's agent as a GIF."""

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
from purejaxppo.core.types import EnvBatch, PyTree
from purejaxppo.envs.drawing import drawer_for, import_pygame
from purejaxppo.envs.suites import by_name
from purejaxppo.loop.matches import evaluation_env
from purejaxppo.loop.rollout import act_with
from purejaxppo.runs.store.agents import GivenConfig, StoredAgent, open_agent, output_path
from purejaxppo.runs.store.folder import open_run
from purejaxppo.util.storage import PathLike, replacing

_MAX_FPS = 50  # viewers slow a faster GIF down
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
    """Play one episode with one seed's policy, and draw it as a GIF.

    Args:
        run: The run's folder.
        out: The `.gif` file to write. By default it is `seed-I.gif` in the run's folder.
        seed_index: Which seed plays, counted from 0.
        greedy: Whether to take the most likely actions, instead of sampling as in training.
        max_steps: The step at which the episode is cut off.
        best: Whether to use the policy with the best `eval_return`, instead of the last one.
        config: Your custom objects, as for `load`.

    Returns:
        The path of the file.

    Examples:
        >>> print(runs.render("runs/a", max_steps=5))
        runs/a/seed-0.gif
    """
    folder, max_steps = open_run(run), checks.episodes("max_steps", max_steps)
    path = output_path(folder, out, seed_index, best, ".gif")
    if path.suffix.lower() != ".gif":
        raise ValueError(f"out={str(out)!r} must end in .gif.")
    agent = open_agent(folder, seed_index, config, best)
    env = agent.trainer.env
    if env.on_host:
        frames, frames_per_second = _play_on_host(agent, greedy, max_steps)
    else:
        draw, frames_per_second = drawer_for(env.env)
        every = math.ceil(frames_per_second / _MAX_FPS)
        frames = draw(_play(agent, greedy, max_steps)[::every], agent.state.env_params)
        frames_per_second /= every
    first, *rest = map(_as_image, frames)
    with replacing(path) as file:
        duration = 1000 / frames_per_second
        first.save(file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
    return path


def _play(agent: StoredAgent, greedy: bool, max_steps: int) -> list[PyTree]:
    """Return the environment's state at each step of one episode."""
    policy, params = agent.policy, agent.state.env_params
    env = evaluation_env(agent.trainer.env, policy.network)

    @jax.jit
    def step(envs: EnvBatch, carry: PyTree, key: jax.Array) -> tuple[EnvBatch, PyTree, jax.Array]:
        action_key, env_key = jax.random.split(key)
        noise = 0.0 if greedy else policy.actions.noise(action_key, (env.agents,))
        decision = act_with(policy)(envs.obs, carry, noise)
        keys = jnp.repeat(env_key[None], env.agents)
        envs, outcome = env.step(keys, envs, decision.env_action, params, restart=False)
        return envs, decision.carry, outcome.ended[0]

    reset_key, *step_keys = jax.random.split(agent.key, max_steps + 1)
    envs = jax.jit(env.reset)(jnp.repeat(reset_key[None], env.agents), params)
    carry, visited = repeated(policy.network.initial_carry(), env.agents), [envs.state]
    for step_key in step_keys:
        envs, carry, ended = step(envs, carry, step_key)
        if not (ended and env.auto_reset):  # then the state is the next episode's
            visited.append(envs.state)
        if ended:
            break
    return [jax.tree.map(lambda x: x[0], env_state) for env_state in visited]


def _play_on_host(agent: StoredAgent, greedy: bool, max_steps: int) -> tuple[Iterable[Any], float]:
    """Return the frames of one episode in a Gymnasium environment, and the frames per second."""
    adapter: Any = agent.trainer.env.env  # a GymnasiumAdapter
    config = agent.trainer.config
    if config.action_delay:
        raise ValueError("render can't apply action_delay in a Gymnasium environment.")
    policy = agent.policy.replace(action_array=None)  # the adapter joins an action's parts itself
    import_pygame()
    is_registered = isinstance(config.env, str) and config.env.lower().startswith("gymnasium/")
    kwargs = {**(config.env_kwargs or {}), "render_mode": "rgb_array"}
    with closing(by_name(config.env, kwargs) if is_registered else adapter.make()) as env:
        if env.render_mode != "rgb_array":
            raise ValueError(f"To draw {adapter.name}, make it with render_mode='rgb_array'.")
        obs, carry = adapter.reset(env, int(jax.random.bits(agent.key)))[0], policy.initial_carry()
        frames, step = [env.render()], jax.jit(Policy.step)
        for step_key in jax.random.split(agent.key, max_steps):
            action, carry = step(policy, obs, carry, None if greedy else step_key)
            (env_action,) = adapter.split_actions(
                jax.tree.map(lambda x: np.asarray(x)[None], action)
            )
            obs, _, terminated, truncated, _ = adapter.step(env, env_action)
            frames.append(env.render())
            if terminated or truncated:
                break
        return frames, min(env.metadata.get("render_fps", 25), _MAX_FPS)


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
