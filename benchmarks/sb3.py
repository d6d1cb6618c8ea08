"""Stable-Baselines3 on a one-seed workload, with Gymnasium's version of the environment."""

import time
from typing import Any

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks import workloads
from benchmarks.workloads import Workload

_MAX_UPDATES = 100  # its speed is steady long before, and the whole budget would take minutes


def measure_sb3(workload: Workload) -> dict[str, Any]:
    """One timing of at most `_MAX_UPDATES` updates, so its return is that of a shorter run."""
    config = workload.config()
    model = PPO(
        "MlpPolicy",
        make_vec_env(workload.env, workload.num_envs, seed=0),
        learning_rate=config.learning_rate,
        n_steps=config.num_steps,
        batch_size=config.batch_size // config.num_minibatches,
        n_epochs=config.update_epochs,
        ent_coef=config.ent_coef,
        vf_coef=config.vf_coef,
        max_grad_norm=config.max_grad_norm,
        policy_kwargs={
            "net_arch": list(workloads.HIDDEN_SIZES),
            "activation_fn": {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[workload.activation],
        },
        device="cpu",  # as its manual advises for an MLP
        seed=0,
    )
    steps = min(workload.num_updates, _MAX_UPDATES) * config.batch_size
    started = time.perf_counter()
    model.learn(steps)
    seconds = time.perf_counter() - started
    final_return, _ = evaluate_policy(model, make_vec_env(workload.env, 8), 64, deterministic=False)
    return {
        "compile_seconds": 0.0,
        "seconds": [seconds],
        "steps_per_second": steps / seconds,
        "final_return": float(final_return),
    }
