"""Errors for arguments that a `Trainer` method can't use, and warnings for doubtful ones."""

from typing import Any

import jax
import numpy as np

from purejaxppo.config import Config, PastSelves, built_in_name, part_settings, traced_checks
from purejaxppo.config.extensions import having_hook
from purejaxppo.core.types import TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.envs.sim_to_real import delay_range
from purejaxppo.loop.hparams import check_same_meaning
from purejaxppo.util.errors import refuse_if_new, warn
from purejaxppo.util.replicas import replica_count


def static(name: str, value: Any) -> Any:
    """Return an argument that must not be traced, or raise `ValueError` with the remedy."""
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


def check_suits_env(config: Config, env: EnvSpec, recurrent: bool) -> None:
    """Refuse the settings that this environment can't be trained with."""
    if config.stagger_resets and (env.on_host or not env.time_limit):
        raise ValueError(
            "stagger_resets=True is for JAX environments with a time limit, such as "
            "max_steps_in_episode. Set it to False."
        )
    if config.training_time_limit and (env.on_host or env.is_game or config.opponents):
        raise ValueError(
            "training_time_limit is for JAX environments, and not for games or opponents. Set it "
            "to None."
        )
    if config.training_time_limit and having_hook(config.extensions, "at_reset"):
        raise ValueError(
            "An episode that training_time_limit starts would skip the extension's at_reset. Set "
            "training_time_limit=None, and lower the environment's own time limit instead."
        )
    if env.hides_information and built_in_name("advantage", config.advantage) == "n_step":
        refuse_if_new(
            "advantage='n_step' would bootstrap from the opponent's value, which can't see the "
            "player's cards. Use 'gae', 'td' or 'monte_carlo'."
        )
    if env.is_game and recurrent:
        refuse_if_new(  # a stored run had opponents, which are left out when it only acts
            "In self-play a recurrent network would share its memory between the players. Give "
            "the other player its own: opponents=PastSelves(size=1, every=1) is the latest policy."
        )


def check_can_run(state: TrainState, config: Config, agents: int, num_updates: int) -> None:
    """Refuse a state that doesn't fit the config, which would train wrongly in silence."""
    check_one_agent(state)
    if (count := len(state.envs.obs[0]) * replica_count() // agents) != config.num_envs:
        raise ValueError(
            f"This state has num_envs={count}, but the config has {config.num_envs}. To go on "
            "under other settings, start from its policy: init(key, policy=...)."
        )
    delayed = jax.tree.leaves(state.envs.delayed)
    if (longest := delayed[0].shape[1] if delayed else 0) != delay_range(config)[1]:
        raise ValueError(
            f"This state's action_delay is at most {longest}, unlike the config's. To go on under "
            "other settings, start from its policy: init(key, policy=...)."
        )
    for part, name in {"evaluation": "eval_every", "info": "log_info"}.items():
        if getattr(config, name) and part not in state.extensions.common:
            raise ValueError(
                f"This state began without {name}. To go on with it, start from its policy: "
                "init(key, policy=...)."
            )
    pool, wanted = (
        state.extensions.common.get("opponents"),
        part_settings("opponents", config.opponents),
    )
    if isinstance(wanted, PastSelves) and (
        not pool or len(jax.tree.leaves(pool)[0]) != wanted.size
    ):
        raise ValueError(
            f"This state has no pool of {wanted.size} past selves. To go on with one, start from "
            "its policy: init(key, policy=...)."
        )
    if missing := [name for name in traced_checks(config) if name not in state.hparams]:
        raise ValueError(
            f"state.hparams lacks {', '.join(missing)}. To change some and keep the rest, use "
            "state.replace(hparams={**state.hparams, 'learning_rate': ...})."
        )
    _warn_if_finished(state, config, num_updates)


def check_same_parts(state: TrainState, fresh: TrainState) -> None:
    """Name the setting behind a failed update, if the state has other parts than a `fresh` one."""
    check_same_meaning(state.configured.policy_settings, fresh.configured.policy_settings)
    settings = {
        "envs": "env, randomize or opponents",
        "opt_state": "optimizer or network",
        "critic_opt_state": "extra_critic_steps",
        "algorithm_state": "algorithm",
    }
    for part, setting in settings.items():
        if len({jax.tree.structure(getattr(x, part)) for x in (state, fresh)}) > 1:
            raise ValueError(
                f"This state began with another {setting}. To go on under this config, start from "
                "its policy: init(key, policy=...)."
            )


def _warn_if_finished(state: TrainState, config: Config, num_updates: int) -> None:
    done = _known(state.update_index)
    past = num_updates + (0 if done is None else int(done.max())) - config.num_updates
    falls = (config.schedules or {}).get("learning_rate") in ("linear", "cosine")
    if past > 0 and (falls or config.effective.anneal_lr):
        cause, remedy = (
            ("Its schedule", "drop it") if falls else ("anneal_lr", "set anneal_lr=False")
        )
        warn(
            f"{cause} takes the learning rate to 0 after {config.num_updates} updates, so "
            f"{min(past, num_updates)} of these {num_updates} will learn nothing. Raise "
            f"total_timesteps, {remedy}, or start again with init(key, policy=...)."
        )


def _known(value: Any) -> np.ndarray | None:
    """Return a concrete value, for all agents under `vmap`. Under `jit`, return None."""
    while isinstance(value, jax.core.Tracer):
        value = getattr(value, "val", None)
    is_here = value is not None and getattr(value, "is_fully_addressable", True)
    return np.asarray(value) if is_here and np.asarray(value).dtype.kind in "biuf" else None
