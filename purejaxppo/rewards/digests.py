"""Telling two stages of one kind apart, in the files that record them by name."""

import hashlib

import jax
import numpy as np

from purejaxppo.core.types import PyTree


def digest_of(tree: PyTree) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        digest.update(np.asarray(leaf, np.float32).tobytes())  # as training reads them
    return digest.hexdigest()[:8]
