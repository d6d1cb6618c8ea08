"""Environments: found by name, checked, and shown to the trainer as one `EnvSpec`."""

from purejaxppo.envs.make import env_of, make_env
from purejaxppo.envs.spec import EnvSpec
