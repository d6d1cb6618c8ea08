"""The kernels hold copies of PPO's loss and of the networks, so an edit must switch them off.

After a change that the kernels follow, or that leaves the maths alone, store the new digest here.
`tests/backends/test_edits.py` prints it.
"""

import hashlib
import inspect
import re
from typing import Any

from purejaxppo.agent import distributions
from purejaxppo.agent.networks import builtin, convolution, dense, memory, tower
from purejaxppo.core import losses

LOSS_DIGEST = "2aa4830174e3ec35"
NETWORK_DIGEST = "305dd4239c08118e"


def loss_is_edited(loss: Any) -> bool:
    """`loss` is the method of an algorithm."""
    return loss_digest(type(loss.__self__)) != LOSS_DIGEST


def network_is_edited() -> bool:
    return network_digest() != NETWORK_DIGEST


def loss_digest(algorithm: Any) -> str:
    return _digest(algorithm.loss, algorithm.value_loss, losses, distributions)


def network_digest() -> str:
    return _digest(builtin, convolution, dense, memory, tower)


def _digest(*parts: Any) -> str:
    """It is not cached, since a notebook may reload a module that has been edited."""
    if any(hasattr(part, "__wrapped__") for part in parts):  # it would show the original's source
        return "unknown"
    try:
        source = "".join(map(inspect.getsource, parts))
    except (OSError, TypeError):  # it was typed at a prompt, so it is not ours
        return "unknown"
    without_comments = re.sub(r"\s*#.*|\s+$", "", source, flags=re.MULTILINE)
    return hashlib.sha256(without_comments.encode()).hexdigest()[:16]
