import subprocess
import sys

import jax
import numpy as np
import pytest

from purejaxppo import load_policy
from tests import modules
from tests.helpers import assert_same_bits, random_policy, tiny_config
from tests.probes import Probe
from tests.test_contract import CASES


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_network_and_space_comes_back_whole(name, tmp_path):
    env, settings = CASES[name]
    policy = random_policy(tiny_config(env, **settings))
    policy.save(tmp_path / "policy")
    own = settings["network"] if name.startswith(("linen", "nnx")) else None
    loaded = load_policy(tmp_path / "policy", network=own)
    # The structure holds all that is static: the network, the spaces, the masks.
    assert jax.tree.structure(loaded) == jax.tree.structure(policy)
    assert_same_bits(loaded, policy)
    assert [path.name for path in tmp_path.iterdir()] == ["policy"]


@pytest.mark.slow
def test_a_new_process_acts_alike_without_importing_gymnax(tmp_path):
    policy = random_policy(tiny_config("Pendulum-v1", normalize_obs=True))
    moments = policy.obs_moments[0]
    policy = policy.replace(obs_moments=(moments._replace(mean=moments.mean + 1000),))
    policy.save(tmp_path / "policy.npz")
    script = """
import sys, jax, purejaxppo
print(jax.jit(purejaxppo.load_policy(sys.argv[1]).act)([1000.0, 1001.0, 999.5])[0])
assert "gymnax" not in sys.modules
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "policy.npz"])
    assert abs(float(printed) - policy.act([1000.0, 1001.0, 999.5])[0]) < 1e-5


def test_an_own_network_must_be_passed_again(tmp_path):
    random_policy(tiny_config(Probe(), network=modules.Linen(2))).save(path := tmp_path / "policy")
    with pytest.raises(ValueError, match=r"Linen, by name only.*network="):
        load_policy(path)
    with pytest.raises(ValueError, match="network= is not the one"):
        load_policy(path, network=lambda rngs: modules.NNX(3, 2, rngs))


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-30], lambda data: b"", lambda data: data[:200] + b"??" + data[202:]],
)
def test_a_damaged_file_is_named(damage, tmp_path):
    random_policy(tiny_config(Probe())).save(path := tmp_path / "policy")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{path} is damaged"):
        load_policy(path)


def test_a_batch_of_policies_is_refused(tmp_path):
    batch = jax.tree.map(lambda x: np.stack([x, x]), random_policy(tiny_config(Probe())))
    with pytest.raises(ValueError, match="batch of policies"):
        batch.save(tmp_path / "policy")
