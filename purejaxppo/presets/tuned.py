"""Settings found on seed 0. `docs/presets.md` has their results."""

from typing import Any

_SMALL = {"hidden_sizes": (32, 32), "normalize_obs": True}
_MINATAR = {
    "total_timesteps": 10_000_000,
    "num_envs": 64,
    "activation": "relu",
}
_WITH_MUON = _MINATAR | {
    **{"num_envs": 128, "num_steps": 64, "update_epochs": 2, "num_minibatches": 4},
    **{"optimizer": "muon", "learning_rate": 0.012, "hidden_sizes": (128, 64), "layer_norm": True},
}
_GAME = {
    **{"num_envs": 256, "num_steps": 16, "learning_rate": 0.003, "gamma": 1.0},
    **{"activation": "relu", "hidden_sizes": (128, 128), "normalize_reward": False},
}
_CONTROL = {
    **{"total_timesteps": 6_000_000, "num_envs": 256, "num_steps": 32, "learning_rate": 0.003},
    **{"gamma": 0.995, "ent_coef": 0.003, "normalize_obs": True, "stagger_resets": True},
}
_ANT = {
    **{"total_timesteps": 3_000_000, "num_envs": 128, "num_steps": 16, "update_epochs": 5},
    **{"learning_rate": 0.0006, "gamma": 0.97, "gae_lambda": 0.9, "ent_coef": 0.002},
    **{"initial_std": 0.4, "hidden_sizes": (128, 128), "normalize_obs": True},
    "stagger_resets": True,
}
_CRAFTAX = {
    **{"total_timesteps": 1_000_000, "num_envs": 64, "num_steps": 32, "update_epochs": 3},
    **{"num_minibatches": 4, "optimizer": "muon", "learning_rate": 0.004, "weight_decay": 0.1},
    **{"gamma": 0.96, "gae_lambda": 0.6, "ent_coef": 0.015, "vf_coef": 1.0, "normalize_obs": True},
    **{"network": "cnn", "network.image_shape": (7, 9, 21)},
    **{"network.channels": (16, 16), "network.kernel_sizes": (1, 3), "hidden_sizes": (128, 128)},
    **{"activation": "relu", "layer_norm": True, "shared_trunk": True},
}

# Brax publishes no PPO settings for these.
BORROWED = dict.fromkeys(
    ("brax/fast", "brax/hopper", "brax/swimmer", "brax/walker2d"), _ANT | {"gamma": 0.995}
)

TUNED: dict[str, dict[str, Any]] = {
    "CartPole-v1": {
        "total_timesteps": 65_536,
        "num_minibatches": 4,
        "learning_rate": 0.012,
        "gae_lambda": 0.97,
        "hidden_sizes": (32, 32),
    },
    "Acrobot-v1": _SMALL
    | {
        "total_timesteps": 1_000_000,
        "learning_rate": 0.015,
        "gamma": 0.995,
        "gae_lambda": 0.85,
        "clip_eps": 0.35,
        "ent_coef": 0.0,
    },
    "Pendulum-v1": {
        "total_timesteps": 300_000,
        "learning_rate": 0.0035,
        "gamma": 0.98,
        "gae_lambda": 0.91,
    },
    "MountainCar-v0": _SMALL
    | {
        "total_timesteps": 500_000,
        "num_steps": 64,
        "num_minibatches": 4,
        "learning_rate": 0.0077,
        "gamma": 0.995,
        "gae_lambda": 0.89,
        "ent_coef": 0.02,
    },
    "MountainCarContinuous-v0": _SMALL
    | {
        "total_timesteps": 100_000,
        "num_steps": 64,
        "learning_rate": 0.008,
        "gamma": 0.9999,
        "ent_coef": 0.005,
        "initial_std": 1.5,
    },
    "Breakout-MinAtar": _MINATAR
    | {
        "learning_rate": 0.004,
        "weight_decay": 0.04,
        "gae_lambda": 0.93,
        "ent_coef": 0.02,
        "hidden_sizes": (256, 32),
    },
    "SpaceInvaders-MinAtar": _WITH_MUON | {"gamma": 0.98, "gae_lambda": 0.8, "ent_coef": 0.03},
    "Asterix-MinAtar": _WITH_MUON | {"gae_lambda": 0.85, "ent_coef": 0.02},
    "Freeway-MinAtar": _MINATAR
    | {
        **{"num_envs": 128, "num_steps": 64, "update_epochs": 3, "num_minibatches": 4},
        **{"learning_rate": 0.0025, "weight_decay": 0.15, "gamma": 0.995, "gae_lambda": 0.7},
        **{"hidden_sizes": (256, 32), "stagger_resets": True},
    },
    # Its simulator is ten times slower than the others'.
    "Seaquest-MinAtar": _WITH_MUON
    | {
        "total_timesteps": 6_000_000,
        "learning_rate": 0.004,
        "gamma": 0.997,
        "gae_lambda": 0.8,
        "ent_coef": 0.03,
    },
    "playground/CartpoleSwingup": _CONTROL,
    "playground/PendulumSwingup": _CONTROL,
    "brax/ant": _ANT,
    "craftax/Craftax-Classic-Symbolic-v1": _CRAFTAX,
    "xminigrid/MiniGrid-DoorKey-6x6": {
        **{"total_timesteps": 1_000_000, "num_envs": 64, "num_steps": 32, "num_minibatches": 4},
        **{"learning_rate": 0.002, "gae_lambda": 0.9, "activation": "relu", "normalize_obs": True},
    },
    "gymnasium/LunarLander-v3": {
        **{"total_timesteps": 400_000, "num_steps": 64, "learning_rate": 0.003, "gamma": 0.995},
        **{"gae_lambda": 0.97, "normalize_obs": True},
    },
    "jaxmarl/MPE_simple_spread_v3": {
        "total_timesteps": 8_000_000,
        "num_envs": 64,
        "num_steps": 32,
        "learning_rate": 0.002,
        "gamma": 0.95,
        "gae_lambda": 0.9,
        "activation": "relu",
        "normalize_obs": True,
    },
    "jaxmarl/overcooked": {
        "total_timesteps": 2_000_000,
        "num_envs": 32,
        "learning_rate": 0.002,
        "ent_coef": 0.02,
        "activation": "relu",
    },
    # A high entropy keeps poor moves in the games, so that it learns to answer them.
    "pgx/tic_tac_toe": _GAME | {"total_timesteps": 2_000_000, "ent_coef": 0.3},
    "pgx/connect_four": _GAME | {"total_timesteps": 3_000_000, "ent_coef": 0.05},
    "MemoryChain-bsuite": {
        "total_timesteps": 38_400,
        "num_envs": 32,
        "num_steps": 12,
        "num_minibatches": 2,
        "learning_rate": 0.01,
        "network": "gru",
        "network.size": 16,
        "hidden_sizes": (16,),
    },
}
