"""What a state says of its run, so that a result can be plotted and compared without its config.

The facts are an array of bytes. As a static field they would be a part of the state's structure,
and the states of two configs could then never meet in one `jax.tree.map` or `lax.scan`.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from purejaxppo.config import Config
from purejaxppo.config.records import ONLY_IN_TRAINING, task_digest, to_record
from purejaxppo.envs.suites import canonical_name
from purejaxppo.util.errors import name_of

_SIZE, _LONGEST_NAME = 256, 160  # bytes


def facts_of(config: Config) -> np.ndarray:
    env = canonical_name(config.env) if isinstance(config.env, str) else name_of(config.env)
    variant = task_digest(to_record(config.replace(**ONLY_IN_TRAINING)))
    numbers = json.dumps([config.batch_size, config.eval_every, bool(config.teams), variant])
    text = f"{numbers}\n".encode() + env.encode()[-_LONGEST_NAME:]
    return np.frombuffer(text.ljust(_SIZE), np.uint8)


def read_facts(facts: np.ndarray) -> Mapping[str, Any]:
    numbers, _, env = facts.tobytes().decode(errors="ignore").partition("\n")
    names = "batch_size", "eval_every", "teams", "variant"
    return {"env": env.rstrip(), **dict(zip(names, json.loads(numbers), strict=True))}
