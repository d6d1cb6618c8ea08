import subprocess
import sys

import pytest

import purejaxppo
from tests.processes import as_users_have_it


def test_every_public_name_imports():
    assert [getattr(purejaxppo, name).__name__ for name in purejaxppo.__all__] == purejaxppo.__all__


@pytest.mark.slow
@pytest.mark.default_compiler
def test_chunks_in_one_process_give_the_bits_of_one_call_in_another(kernel):
    """With all of XLA's optimisations on, as users have them."""
    script = """
import hashlib, sys, jax
from purejaxppo import make_train, make_trainer
from tests.helpers import keys, tiny_config
config = tiny_config("Pendulum-v1", normalize_obs=True, kernel=sys.argv[1])
if sys.argv[2] == "whole":
    state = jax.jit(jax.vmap(make_train(config)))(keys(2)).state
else:
    trainer = make_trainer(config)
    state = jax.jit(jax.vmap(trainer.init))(keys(2))
    run = jax.jit(jax.vmap(lambda state: trainer.run(state, 1).state))
    for _ in range(config.num_updates):
        state = run(state)
print(hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(state))).hexdigest())
"""
    whole, chunked = (
        subprocess.check_output([sys.executable, "-c", script, kernel, way], env=as_users_have_it())
        for way in ("whole", "chunked")
    )
    assert whole == chunked
