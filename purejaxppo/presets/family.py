"""Settings for the other algorithms, found on seed 0. `docs/algorithms.md` has their results."""

from typing import Any

_IN_EPOCHS = {"total_timesteps": 65_536, "num_minibatches": 4, "hidden_sizes": (32, 32)}
_IN_SINGLE_STEPS = {
    "total_timesteps": 200_000,
    "num_steps": 32,
    "gae_lambda": 0.995,
    "ent_coef": 0.02,
    "hidden_sizes": (32, 32),
}

TUNED_FAMILY: dict[str, dict[str, dict[str, Any]]] = {
    "CartPole-v1": {
        "ppo_penalty": _IN_EPOCHS
        | {"learning_rate": 0.008, "gae_lambda": 0.98, "algorithm.desired_kl": 0.04},
        "trpo": _IN_EPOCHS | {"learning_rate": 0.008, "algorithm.max_kl": 0.04},
        "a2c": _IN_SINGLE_STEPS | {"learning_rate": 0.006},
        "a3c": _IN_SINGLE_STEPS | {"learning_rate": 0.003},
        "reinforce": {
            "total_timesteps": 500_000,
            "num_envs": 4,
            "learning_rate": 0.018,
            "gamma": 0.993,
            "hidden_sizes": (32, 32),
            "algorithm.baseline_rate": 0.16,
        },
        "q_learning": {
            "total_timesteps": 300_000,
            "num_steps": 32,
            "update_epochs": 2,
            "num_minibatches": 4,
            "learning_rate": 0.002,
            "gae_lambda": 0.7,
            "max_grad_norm": 10.0,
            "normalize_obs": True,
            "activation": "relu",
            "algorithm.epsilon_end": 0.035,
        },
    },
    "Pendulum-v1": {
        "ppo_penalty": {
            "total_timesteps": 200_000,
            "learning_rate": 0.003,
            "gamma": 0.96,
            "gae_lambda": 0.91,
            "algorithm.desired_kl": 0.03,
        },
        "trpo": {
            "total_timesteps": 300_000,
            "learning_rate": 0.007,
            "gamma": 0.96,
            "gae_lambda": 0.8,
            "ent_coef": 0.0,
            "normalize_obs": True,
            "hidden_sizes": (32, 32),
            "algorithm.max_kl": 0.016,
        },
    },
}
