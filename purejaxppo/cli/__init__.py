"""The `purejaxppo` command. Commands import JAX only when they run, so that `--help` is quick."""

import sys
from collections.abc import Sequence
from typing import Annotated, Literal

import tyro

from purejaxppo.config import Config, checks


def train(
    env: Annotated[str, tyro.conf.arg(metavar="ENV")],
    /,
    seeds: int = 1,
    seed: int = 0,
    total_timesteps: Annotated[float, tyro.conf.arg(metavar="STEPS")] = Config.total_timesteps,
    kernel: Literal["auto", "xla", "fused"] = "auto",
) -> None:
    """Train agents side by side, then print their returns and the steps per second.

    Args:
        env: A gymnax environment, such as CartPole-v1.
        seeds: How many agents to train.
        seed: The number that all their random keys derive from.
        total_timesteps: Environment steps for each agent, such as 300000 or 3e5.
        kernel: Whether the network runs in the fused CPU kernel or in plain JAX.
    """
    total_timesteps = checks.count("--total-timesteps", total_timesteps)
    config = Config(env=env, total_timesteps=total_timesteps, kernel=kernel)
    checks.count("--seeds", seeds)
    if not 0 <= seed < 2**32:
        raise ValueError(f"--seed={seed} is out of range: it must be from 0 to {2**32 - 1}.")

    from purejaxppo.cli.training import train_and_report

    train_and_report(config, seeds, seed)


def info() -> None:
    """Show the devices, the versions, and whether the fused kernel or plain JAX trains, and why."""
    from purejaxppo.cli.information import print_information

    print_information()


def main(args: Sequence[str] | None = None) -> None:
    try:
        tyro.extras.subcommand_cli_from_dict(
            {"train": train, "info": info},
            prog="purejaxppo",
            description="PPO that never leaves the device.",
            args=args,
        )
    except ValueError as error:
        print(f"purejaxppo: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("purejaxppo: interrupted.", file=sys.stderr)
        sys.exit(130)
