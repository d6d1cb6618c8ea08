"""An edit to the loss or to a network is never lost in a kernel that has the original."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import purejaxppo
from purejaxppo import make_train
from purejaxppo.algorithms.ppo import PPO
from purejaxppo.backends import edits
from tests.helpers import keys, tiny_config
from tests.probes import Probe


@pytest.mark.every_python
def test_the_stored_digests_are_those_of_the_source():
    """If this fails, make the kernels follow the change, and then store what it prints."""
    found = edits.loss_digest(), edits.network_digest()
    assert found == (edits.LOSS_DIGEST, edits.NETWORK_DIGEST)


@pytest.mark.usefixtures("kernel_is_built")
def test_a_patched_value_loss_is_what_trains(monkeypatch):
    @functools.wraps(PPO.value_loss)
    def constant(self, value, old, hparams):
        return 0 * value + 7

    monkeypatch.setattr(PPO, "value_loss", constant)
    metrics = jax.jit(make_train(tiny_config(Probe(), kernel="fused")))(keys(1)[0]).metrics
    assert (metrics["value_loss"] == 7).all()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("agent.distributions.DiscreteActions.entropy", (True, False)),
        ("algorithms.ppo.clipped_value_error", (True, False)),
        ("agent.networks.memory._cell", (False, True)),
        ("loop.rollout.collect_rollout", (False, False)),
    ],
)
def test_a_patch_counts_as_an_edit_if_a_kernel_would_miss_it(name, expected, monkeypatch):
    monkeypatch.setattr(f"purejaxppo.{name}", lambda *_: None)
    assert (edits.loss_is_edited(), edits.network_is_edited()) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("algorithms/ppo.py", "- hparams[", "+ hparams[", "True False"),
        ("agent/policy.py", "masked(location,", "masked(2 * location,", "True False"),
        ("agent/networks/memory.py", "new = jnp.tanh", "new = jnp.sin", "False True"),
        ("algorithms/ppo.py", "(new.actor)\n", "(new.actor)  # why\n\n", "False False"),
    ],
)
def test_an_edit_in_a_checkout_is_noticed_but_a_comment_is_not(tmp_path, file, old, new, expected):
    package = shutil.copytree(Path(purejaxppo.__file__).parent, tmp_path / "purejaxppo")
    source = (package / file).read_text()
    assert old in source
    (package / file).write_text(source.replace(old, new), newline="\r\n")
    script = """
from purejaxppo.backends import edits
print(edits.loss_is_edited(), edits.network_is_edited())
"""
    found = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert found.strip() == expected
