"""The training runs that every library is timed on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import Array

from purejaxppo import Config

EPOCHS = 4
HIDDEN_SIZES = (64, 64)
LEARNING_RATE = 3e-4
MAX_GRAD_NORM = 0.5
ENT_COEF = 0.01


@dataclass(frozen=True)
class Workload:
    env: str
    num_envs: int
    num_steps: int
    num_minibatches: int
    activation: str
    seeds: int
    num_updates: int
    network: str = "mlp"
    hidden_sizes: tuple[int, ...] = HIDDEN_SIZES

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
        """Nobody wraps one seed in `vmap`, and doing so slows Rejax by a quarter or more."""
        return train if self.seeds == 1 else jax.vmap(train)

    def config(self) -> Config:
        """Our default loss, with the peers' constant rate, value weight and raw rewards."""
        return Config(
            env=self.env,
            total_timesteps=self.steps_per_seed,
            num_envs=self.num_envs,
            num_steps=self.num_steps,
            num_minibatches=self.num_minibatches,
            update_epochs=EPOCHS,
            network=self.network,
            hidden_sizes=self.hidden_sizes,
            activation=self.activation,
            learning_rate=LEARNING_RATE,
            max_grad_norm=MAX_GRAD_NORM,
            ent_coef=ENT_COEF,
            vf_coef=0.25,
            anneal_lr=False,
            normalize_obs=False,
            normalize_reward=False,
        )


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

# Each is meant to take a card a second or two.
GPU = {
    "single": replace(STANDARD["single"], num_updates=100),
    "thousands": replace(STANDARD["single"], seeds=2048, num_updates=20),
    "minatar": STANDARD["minatar"],
    "minatar-seeds": replace(STANDARD["minatar"], seeds=64, num_updates=10),
    "large-batch": Workload("CartPole-v1", 16_384, 32, 16, "tanh", seeds=1, num_updates=60),
    "robot": Workload("brax/ant", 4096, 32, 32, "tanh", 1, num_updates=3, hidden_sizes=(256, 256)),
}

WORKLOADS = STANDARD | NETWORKS | OTHERS
