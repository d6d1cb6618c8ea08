"""The kernels hold copies of PPO's loss and of the networks, so an edit must switch them off.

After a change that the kernels follow, or that leaves the maths alone, store the new digest here.
`tests/backends/test_edits.py` prints it.
"""

import hashlib
import inspect
import re
from functools import cache
from typing import Any

from purejaxppo.agent import distributions
from purejaxppo.agent.networks import builtin, convolution, dense, memory, tower
from purejaxppo.core import losses

LOSS_DIGEST = "cf3162bb3e431faa"
NETWORK_DIGEST = "305dd4239c08118e"


def loss_is_edited(loss: Any) -> bool:
    """`loss` is the method of an algorithm."""
    return loss_digest(type(loss.__self__)) != LOSS_DIGEST


def network_is_edited() -> bool:
    return network_digest() != NETWORK_DIGEST


def loss_digest(algorithm: Any) -> str:
    # A wrapper can pass for the function that it wraps, but its code can't.
    methods = (getattr(x, "__code__", None) for x in (algorithm.loss, algorithm.value_loss))
    return _digest(*methods, losses, distributions)


def network_digest() -> str:
    return _digest(builtin, convolution, dense, memory, tower)


@cache
def _digest(*parts: Any) -> str:
    try:
        source = "".join(map(inspect.getsource, parts))
    except (OSError, TypeError):  # it was typed at a prompt, so it is not ours
        return "unknown"
    without_comments = re.sub(r"\s*#.*|\s+$", "", source, flags=re.MULTILINE)
    return hashlib.sha256(without_comments.encode()).hexdigest()[:16]
