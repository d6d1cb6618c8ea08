import subprocess
import sys

import purejaxppo


def test_every_public_name_imports():
    assert [getattr(purejaxppo, name).__name__ for name in purejaxppo.__all__] == purejaxppo.__all__


def test_two_processes_give_the_same_bits():
    script = """
import hashlib, jax, tests.conftest
from purejaxppo import make_train
from tests.helpers import keys, tiny_config
from tests.probes import Probe
out = jax.jit(jax.vmap(make_train(tiny_config(Probe()))))(keys(2))
print(hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(out))).hexdigest())
"""
    first, second = (subprocess.check_output([sys.executable, "-c", script]) for _ in range(2))
    assert first == second
