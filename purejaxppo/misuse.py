"""Errors for arguments that a `Trainer` method can't use."""

from typing import Any

import jax

from purejaxppo.config import Config, traced_checks
from purejaxppo.types import TrainState


def static(name: str, value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise ValueError(
            f"{name} shapes the program, so it can't be traced. Use jax.jit(..., "
            f"static_argnames={name!r}), or bind it with functools.partial."
        )
    return value


def check_is_state(state: TrainState) -> None:
    if not isinstance(state, TrainState):
        raise ValueError(f"Expected a TrainState, such as result.state, not {type(state)}.")


def check_one_agent(state: TrainState) -> None:
    check_is_state(state)
    if state.update_index.ndim:
        raise ValueError(
            f"This state holds a batch of agents, of shape {state.update_index.shape}. Map over it "
            "with jax.vmap, or pick one agent: jax.tree.map(lambda x: x[0], state)."
        )


def check_fits(state: TrainState, config: Config, replicas: int) -> None:
    """A state from another config would otherwise train on the wrong samples, in silence."""
    of_state = {
        "num_envs": len(state.envs.obs[0]) * replicas,
        "normalize_obs": state.obs_moments is not None,
        "normalize_reward": state.return_moments is not None,
    }
    for name, value in of_state.items():
        if value != getattr(config, name):
            raise ValueError(
                f"This state has {name}={value}, but the config has {getattr(config, name)}. To go "
                "on under other settings, start from its policy: init(key, policy=...)."
            )
    if missing := [name for name in traced_checks(config) if name not in state.hparams]:
        raise ValueError(
            f"state.hparams lacks {', '.join(missing)}. To change some and keep the rest, use "
            "state.replace(hparams={**state.hparams, 'learning_rate': ...})."
        )
