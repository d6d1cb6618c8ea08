"""What turns a rollout into better parameters."""

from purejaxppo.algorithms.ppo import PPO

ALGORITHMS = {"ppo": PPO}
