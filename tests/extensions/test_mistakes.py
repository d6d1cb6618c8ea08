"""Each error names the method and what was expected, and comes before any training."""

from dataclasses import dataclass

import jax.numpy as jnp
import pytest

from purejaxppo import Config, make_trainer
from purejaxppo.config import as_config
from tests.helpers import tiny_config
from tests.probes import Probe

ZEROS = jnp.zeros(3)
WITH_STATE = {"init": lambda _: {"state": {"count": 0, "mean": ZEROS}}}


def extension(**methods):
    return type("Mine", (), {name: staticmethod(method) for name, method in methods.items()})()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "method", "problem"),
    [
        ("after_rollout", lambda x: x.reward, r"must return a dict.*reward.*returned a"),
        ("after_rollout", lambda x: {"rewards": 1}, r"Did you mean 'reward'"),
        ("after_rollout", lambda x: {"reward": x.obs}, r"shape \(8, 4\), not \(8, 4, 3\)"),
        ("after_rollout", lambda x: {"data": ZEROS}, r"start with \[num_steps, num_envs\]"),
        ("after_rollout", lambda x: {"metrics": {"a": x.reward}}, r"one number.*\(8, 4\)"),
        ("after_rollout", lambda x: {"metrics": {"entropy": 1}}, r"already a metric 'entropy'"),
        ("after_rollout", lambda x: {"metrics": {"=a,b": 1}}, r"must be named in letters"),
        ("after_rollout", lambda x: x.advantage, r"no values or advantages in after_rollout"),
        ("after_rollout", lambda x: x.info["cost"], r"'cost'.*log_info"),
        ("after_rollout", lambda x: 1 / 0, r"ZeroDivisionError"),
        ("after_rollout", lambda x: setattr(x, "reward", 0), r"read-only.*return"),
        ("after_advantages", lambda x: {"obs": x.reward}, r"shape \(8, 4, 3\), not \(8, 4\)"),
        ("after_advantages", lambda x: {"more_samples": {"actions": 1}}, r"mean 'action'"),
        ("before_update", lambda x: x.obs, r"no rollout in before_update"),
        ("before_update", lambda x: {"hparams": {"gama": 1}}, r"Did you mean 'gamma'"),
        ("before_update", lambda x: {"hparams": {"gamma": ZEROS}}, r"shape \(\), not \(3,\)"),
        ("after_update", lambda x: {"env_params": {"length": 2.5}}, r"length is int32"),
        ("after_update", lambda x: {"state": ZEROS}, r"must be nested as .*'mean': \[3\]"),
        ("after_update", lambda x: {"state": {"count": 0.5, "mean": ZEROS}}, r"is int32"),
        ("after_update", lambda x: {"per_env": ZEROS}, r"Return a first one from init"),
        ("init", lambda x: {"per_env": ZEROS}, r"\[num_envs\], which is \(4,\)"),
        ("init", lambda x: {"state": {"net": "mlp"}}, r"state\['net'\] must be an array"),
        ("init", lambda x: {"params": ZEROS}, r"only a method loss"),
        ("loss", lambda x, batch: batch.obs, r"shape \(16,\), but its shape is \(16, 3\)"),
        ("loss", lambda x, batch: x.mean(batch.obs), r"no rollout in loss"),
        ("before_update", lambda x: x.metrics["entropy"], r"come in after_update"),
        ("loss", lambda x, batch: None, r"the loss must be an array"),
        ("loss", lambda x: 0.0, r"TypeError"),
    ],
)
def test_in_a_method(hook, method, problem):
    with pytest.raises(ValueError, match=rf"In Mine\.{hook}\(update.*{problem}"):
        make_trainer(tiny_config(Probe(), extensions=[extension(**WITH_STATE | {hook: method})]))


@dataclass
class MyRND2:
    scale: float = 1.0

    def loss(self, update, minibatch):
        return 0.0


@pytest.mark.parametrize(
    ("extensions", "problem"),
    [
        (MyRND2(), "must be a list"),
        ([MyRND2], r"pass MyRND2\(\)"),
        ([MyRND2(), MyRND2()], "Two extensions are called 'my_rnd2'"),
        ([MyRND2("high")], "extensions.my_rnd2.scale='high' must be a number"),
        ([object()], "none of the methods"),
        ([extension(init=print, after_rolout=print)], "Did you mean after_rollout"),
    ],
)
def test_in_the_config(extensions, problem):
    with pytest.raises(ValueError, match=problem):
        Config(env="e", extensions=extensions)


def test_in_a_mapping_or_with_trpo():
    given = {"env": Probe(), "extensions": [MyRND2()]}
    assert as_config(given | {"extensions.my_rnd2.scale": 3}).extensions == (MyRND2(3),)
    with pytest.raises(ValueError, match=r"Did you mean 'extensions\.my_rnd2\.scale'"):
        as_config(given | {"extensions.rnd.scale": 3})
    with pytest.raises(ValueError, match="my_rnd2 adds a loss, but algorithm='trpo'"):
        make_trainer(given | {"algorithm": "trpo"})
