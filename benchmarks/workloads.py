"""The training runs that are timed, as tables of cases."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import Array

from purejaxppo import Config


@dataclass(frozen=True)
class Workload:
    """The sizes of a training run, which every library is given alike."""

    env: str
    num_envs: int
    num_steps: int
    num_minibatches: int
    activation: str
    seeds: int
    num_updates: int
    network: str = "mlp"
    hidden_sizes: tuple[int, ...] = (64, 64)

    @property
    def steps_per_seed(self) -> int:
        return self.num_envs * self.num_steps * self.num_updates

    @property
    def steps(self) -> int:
        return self.seeds * self.steps_per_seed

    def shortened(self, share: float) -> "Workload":
        return replace(self, num_updates=max(round(self.num_updates * share), 1))

    def keys(self) -> Array:
        """Return the argument of `over_seeds`: a single key if there is one seed."""
        keys = jax.random.split(jax.random.key(0), self.seeds)
        return keys[0] if self.seeds == 1 else keys

    def over_seeds(self, train: Callable[..., Any]) -> Callable[..., Any]:
        """Apply `vmap` only to several seeds, as users do. Over one, it slows Rejax."""
        return train if self.seeds == 1 else jax.vmap(train)

    def compiled(self, train: Callable[[Array], Any]) -> Any:
        """Compile the plain call of `train`, which then takes `keys()`."""
        return jax.jit(self.over_seeds(train)).lower(self.keys()).compile()

    def settings(self) -> dict[str, Any]:
        """Return our default loss, with the peers' learning rate, value weight and raw rewards."""
        return {
            "env": self.env,
            "total_timesteps": self.steps_per_seed,
            "num_envs": self.num_envs,
            "num_steps": self.num_steps,
            "num_minibatches": self.num_minibatches,
            "update_epochs": 4,
            "network": self.network,
            "hidden_sizes": self.hidden_sizes,
            "activation": self.activation,
            "learning_rate": 3e-4,
            "max_grad_norm": 0.5,
            "ent_coef": 0.01,
            "vf_coef": 0.25,
            "anneal_lr": False,
            "normalize_obs": False,
            "normalize_reward": False,
        }

    def config(self, **changes: Any) -> Config:
        return Config(**self.settings()).replace(**changes)


STANDARD = {
    "single": Workload("CartPole-v1", 4, 128, 4, "tanh", seeds=1, num_updates=976),
    "seeds": Workload("CartPole-v1", 4, 128, 4, "tanh", seeds=32, num_updates=96),
    "wide": Workload("CartPole-v1", 1024, 64, 16, "tanh", seeds=1, num_updates=24),
    "minatar": Workload("Breakout-MinAtar", 64, 128, 8, "relu", seeds=1, num_updates=60),
    "continuous": Workload("Pendulum-v1", 32, 64, 8, "tanh", seeds=8, num_updates=96),
}

NETWORKS = {
    "cnn": Workload("Breakout-MinAtar", 64, 128, 8, "relu", seeds=1, num_updates=3, network="cnn"),
    "gru": Workload("CartPole-v1", 64, 128, 4, "tanh", seeds=1, num_updates=12, network="gru"),
}

# Other sizes and environments, to show whether a gain holds beyond the standard five.
OTHERS = {
    "acrobot": Workload("Acrobot-v1", 16, 128, 8, "tanh", seeds=4, num_updates=96),
    "odd": Workload("CartPole-v1", 10, 50, 5, "relu", seeds=3, num_updates=600),
    "mountaincar": Workload("MountainCarContinuous-v0", 256, 16, 4, "tanh", 1, num_updates=240),
    "asterix": Workload("Asterix-MinAtar", 32, 64, 4, "relu", seeds=2, num_updates=60),
    "invaders": Workload("SpaceInvaders-MinAtar", 128, 32, 8, "relu", seeds=1, num_updates=60),
}

# Workloads, each with its changes to the settings, for a comparison with an earlier version.
_PENDULUM = Workload("Pendulum-v1", 32, 64, 8, "tanh", seeds=1, num_updates=200)
_INVADERS = Workload("SpaceInvaders-MinAtar", 128, 64, 4, "relu", 1, 30, hidden_sizes=(128, 64))
FEATURED = {
    "8 environments": (Workload("Acrobot-v1", 8, 128, 4, "tanh", 1, num_updates=300), {}),
    "4 Pendulums": (replace(_PENDULUM, num_envs=4, num_steps=256, num_updates=300), {}),
    "Muon": (replace(_PENDULUM, num_updates=80), {"optimizer": "muon"}),
    "Muon, as in MinAtar's presets": (
        _INVADERS,
        {"optimizer": "muon", "update_epochs": 2, "layer_norm": True},
    ),
    "squashed": (_PENDULUM, {"squash_actions": True}),
    "squashed, 4 layers of swish": (
        replace(_PENDULUM, activation="swish", hidden_sizes=(32,) * 4),
        {"squash_actions": True},
    ),
    "Beta": (_PENDULUM, {"distribution": "beta"}),
    "LSTM": (replace(NETWORKS["gru"], network="lstm"), {}),
}

# Each is meant to take a card a second or two.
GPU = {
    "single": replace(STANDARD["single"], num_updates=100),
    "thousands": replace(STANDARD["single"], seeds=2048, num_updates=20),
    "minatar": STANDARD["minatar"],
    "minatar-seeds": replace(STANDARD["minatar"], seeds=64, num_updates=10),
    "large-batch": Workload("CartPole-v1", 16_384, 32, 16, "tanh", seeds=1, num_updates=60),
    "robot": Workload("brax/ant", 4096, 32, 32, "tanh", 1, num_updates=3, hidden_sizes=(256, 256)),
}

ALL = STANDARD | NETWORKS | OTHERS | GPU

# Each is longer than an episode's 1,000 steps, so that a timing includes the resets.
PLAYGROUND = {
    "CartpoleSwingup": Workload("playground/CartpoleSwingup", 256, 32, 8, "tanh", 1, 32),
    "CheetahRun": Workload("playground/CheetahRun", 64, 32, 4, "tanh", 1, 32),
    "Go1JoystickFlatTerrain": Workload(
        "playground/Go1JoystickFlatTerrain", 64, 32, 4, "tanh", 1, 32, hidden_sizes=(128, 128)
    ),
}

# Stable-Baselines3's defaults, with its batch of 2,048 steps shared among 8 environments.
SB3_DEFAULTS = {
    "num_envs": 8,
    "num_steps": 256,
    "num_minibatches": 32,
    "update_epochs": 10,
    "learning_rate": 3e-4,
    "ent_coef": 0.0,
    "anneal_lr": False,
    "normalize_reward": False,
}
_FEW_STEPS = {"num_envs": 16, "num_steps": 128, "num_minibatches": 8, "update_epochs": 4}
GYMNASIUM = {
    f"{env}, {steps} gradient steps": Config(
        env=f"gymnasium/{env}", total_timesteps=10_240, **SB3_DEFAULTS | changes
    )
    for steps, changes in ((320, {}), (32, _FEW_STEPS))
    for env in ("CartPole-v1", "Acrobot-v1", "LunarLander-v3")
}


def shortened(config: Config, share: float) -> Config:
    """Return `config` with a share of its steps, and at least one update."""
    steps = max(round(config.total_timesteps * share), config.batch_size)
    return config.replace(total_timesteps=steps)
