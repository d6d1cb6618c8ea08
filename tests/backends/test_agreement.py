"""An edit is never lost in a kernel that has the original, and the original never loses it."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import purejaxppo
from purejaxppo import make_train, make_trainer
from purejaxppo.agent import distributions, families
from purejaxppo.agent.networks import deviations, memory
from purejaxppo.agent.networks.builtin import ActorCritic
from purejaxppo.agent.networks.tower import Tower
from purejaxppo.algorithms import ppo
from purejaxppo.algorithms.base import replay
from purejaxppo.algorithms.ppo import PPO
from purejaxppo.backends import agreement
from purejaxppo.core import optimizers, sgd
from purejaxppo.core.sgd import Optimizer
from purejaxppo.extensions.chain import Extensions
from purejaxppo.util.platforms import tracing_for
from tests.backends.cpu.cases import KINDS, random_settings
from tests.helpers import assert_close, keys, tiny_config
from tests.probes import Probe, Target, box, discrete

pytestmark = pytest.mark.usefixtures("kernel_is_built")

CONFIG = tiny_config("CartPole-v1")
LOSS, ACTIVATE, FREEZE = PPO.loss, Tower._activate, ActorCritic.freeze
STEP, STEPS, GELU = Optimizer.step, sgd.descend, nn.gelu


def level_of(trainer):
    with tracing_for("cpu"):
        jax.eval_shape(lambda key: trainer.run(trainer.init(key), 1), jax.random.key(0))
    return trainer.backend.plan.level


def dual_clip(self, policy, hparams, params, minibatch):
    loss, metrics = LOSS(self, policy, hparams, params, minibatch)
    clipped = jnp.minimum(metrics["policy_loss"], 1000 * jnp.abs(minibatch.advantage))
    return loss - metrics["policy_loss"] + clipped, metrics


def with_a_print(*arguments):
    jax.debug.print("a step")
    return LOSS(*arguments)


def huber(value, old, clip_eps):
    return 2 * optax.huber_loss(value, old.target, delta=1000)


def stops_later(loss, optimizer, opt_state, batch, minibatches, hparams):
    hparams = hparams | {"target_kl": 1.5 * hparams["target_kl"]}
    return STEPS(loss, optimizer, opt_state, batch, minibatches, hparams)


def in_other_words(self, policy, hparams, params, minibatch):
    new, old = replay(policy, params, minibatch)
    ratio = jnp.exp(log_ratio := policy.actions.log_prob(new.actor, old.action) - old.log_prob)
    eps, entropy = hparams["clip_eps"], policy.actions.entropy(new.actor)
    bounded = jnp.where(old.advantage > 0, jnp.minimum(ratio, 1 + eps), jnp.maximum(ratio, 1 - eps))
    terms = {"policy_loss": -bounded * old.advantage, "value_loss": (old.target - new.value) ** 2}
    loss = hparams["vf_coef"] * terms["value_loss"] - hparams["ent_coef"] * entropy
    kl, outside = ratio - 1 - log_ratio, (ratio > 1 + eps) | (ratio < 1 - eps)
    others = {"approx_kl": kl, "clip_fraction": outside, "entropy": entropy}
    return loss + terms["policy_loss"], terms | others


def with_eps(change):
    def loss(self, policy, hparams, *rest):
        return in_other_words(self, policy, hparams | {"clip_eps": change(hparams)}, *rest)

    return loss


PATCHES = {
    "a fixed clip": (PPO, "loss", with_eps(lambda _: 0.2), {}, "layers"),
    "a least clip": (PPO, "loss", with_eps(lambda x: x["clip_eps"].clip(0.1)), {}, "layers"),
    "a loss that is changed on its way": (
        *(Extensions, "add_losses", lambda self, loss, *_: lambda *x: loss(*x)),
        *({}, "layers"),
    ),
    "a dual clip": (PPO, "loss", dual_clip, {}, "layers"),
    "a print": (PPO, "loss", with_a_print, {}, "layers"),
    "a Huber loss": (ppo, "value_error", huber, {}, "layers"),
    "a later stop": (sgd, "descend", stops_later, {}, "layers"),
    "Adam's decay": (sgd, "B2", 0.99, {}, "layers"),
    "gradients clipped one by one": (
        *(Optimizer, "step", lambda self, x, grads, *y: STEP(self, x, grads.clip(-1e3, 1e3), *y)),
        *({}, "layers"),
    ),
    "a floor under the standard deviation": (
        *(distributions, "_std", lambda actor: jnp.exp(actor.log_std.clip(-20))),
        *({"env": Target()}, "layers"),
    ),
    "a cap on relu": (
        *(Tower, "_activate", lambda *arguments: jnp.minimum(ACTIVATE(*arguments), 1000)),
        *({"activation": "relu"}, "none"),
    ),
    "the activation of another config": (
        *(Tower, "_activate", lambda self, x, layer: jnp.tanh(x)),
        *({"activation": "elu"}, "none"),
    ),
    "only the gradient": (
        *(Tower, "_activate", lambda self, x, _: x + jax.lax.stop_gradient(jnp.tanh(x) - x)),
        *({}, "none"),
    ),
    "only acting": (
        *(ActorCritic, "freeze", lambda self, x: FREEZE(self, optax.tree.scale(2, x))),
        *({}, "none"),
    ),
    "a library's function": (
        *(nn, "gelu", lambda x: GELU(x, approximate=False)),
        *({"activation": "gelu"}, "none"),
    ),
    "the GRU's gates": (memory, "_sigmoid", jax.nn.hard_sigmoid, {"network": "gru"}, "none"),
    "the LSTM's bias": (memory, "_FORGET_BIAS", 0.0, {"network": "lstm"}, "none"),
    "Muon's iterations": (
        *(optax.contrib, "muon", partial(optax.contrib.muon, ns_steps=4)),
        *({"optimizer": "muon"}, "layers"),
    ),
    "Muon's state": (optimizers, "muon", optax.sgd, {"optimizer": "muon"}, "layers"),
    "a Beta's edge": (
        *(families, "_EDGE", 0.05),
        *({"env": "Pendulum-v1", "distribution": "beta"}, "layers"),
    ),
    "the least deviation": (
        *(deviations, "_LEAST_STD", 0.01),
        *({"env": Target(), "state_dependent_std": True}, "layers"),
    ),
    "the quadrature": (
        *(distributions, "_POINTS", 0 * distributions._POINTS),
        *({"env": Target(), "squash_actions": True}, "layers"),
    ),
    "the same loss": (PPO, "loss", in_other_words, {}, "update"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_lowers_the_plan_if_the_kernel_would_miss_it(name, monkeypatch):
    holder, attribute, patch, settings, expected = PATCHES[name]
    assert level_of(make_trainer(CONFIG)) == "update"
    trainer = make_trainer(CONFIG.replace(**settings))
    monkeypatch.setattr(holder, attribute, patch)
    assert level_of(trainer) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "patch",
    [
        (Tower, "_activate", lambda self, x, layer: jnp.cos(x)),
        (ppo, "value_error", lambda value, old, clip_eps: jnp.abs(value - old.target)),
        (sgd, "EPS", 0.1),
    ],
)
def test_what_is_patched_is_what_trains(patch, monkeypatch):
    def trained(kernel):
        return jax.jit(tracing_for("cpu")(make_train(config.replace(kernel=kernel))))(keys(1)[0])

    config = tiny_config(Probe())
    original = trained("auto").state.params
    monkeypatch.setattr(*patch)
    found, expected = (trained(kernel).state.params for kernel in ("auto", "xla"))
    assert_close(found, expected, 1e-3, 1e-6)
    with pytest.raises(AssertionError):
        assert_close(found, original, 1e-3, 1e-6)


class Spaces:
    auto_reset = False

    def __init__(self, observations, actions):
        self.observation_space, self.action_space = lambda _: observations, lambda _: actions

    def reset(self, key, params):
        spaces = self.observation_space(params)
        return {k: 0 if hasattr(x, "n") else jnp.ones(x.shape) for k, x in spaces.items()}, 0

    def step(self, key, state, action, params):
        return *self.reset(key, params), 1.0, True, False, {}


@pytest.mark.slow
@pytest.mark.every_python
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNEL_TEST_SHAPES", 1))))
def test_odd_shapes_keep_the_kernel(seed, kind):
    spaces, settings = random_settings(seed + 7 * KINDS.index(kind) + 4, kind)
    actions = [box(-1, 1, (17,)), discrete(19), (discrete(2), discrete(3))][seed % 3]
    masks = {"action_mask": box(0, 1, (19,))} if seed % 3 == 1 else {}
    settings |= {"layer_norm": seed % 2 == 0, "clip_value": seed % 4 < 2}
    config = tiny_config(Spaces(spaces | masks, actions), normalize_obs=seed % 5 < 2, **settings)
    assert level_of(make_trainer(config)) == "update"


@pytest.mark.slow
@pytest.mark.every_python
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "muon", "activation": "relu", "layer_norm": True},
        {"squash_actions": True, "activation": "swish", "hidden_sizes": (32, 32, 32, 32)},
        {"distribution": "beta", "activation": "relu"},
        {"state_dependent_std": True, "squash_actions": True, "activation": "swish"},
    ],
)
def test_muon_and_other_distributions_keep_the_kernel(settings):
    spaces = Spaces({"x": box(0, 1, (70,))}, box(-1, 1, (6,)))
    assert level_of(make_trainer(tiny_config(spaces, **settings))) == "update"


@pytest.mark.slow
@pytest.mark.every_python
@pytest.mark.parametrize("switch", [jax.enable_x64, jax.debug_nans])
def test_a_trainer_built_inside_jit_keeps_the_kernel(switch):
    levels = []
    with switch(True):
        jax.jit(lambda: levels.append(level_of(make_trainer(CONFIG.replace(kernel="fused")))))()
    assert levels == ["update"]


def test_a_verdict_serves_later_processes_and_other_batches(monkeypatch):
    level_of(make_trainer(CONFIG))
    monkeypatch.setattr(agreement, "_VERDICTS", {})
    monkeypatch.setattr(agreement, "_are_close", None)
    assert level_of(make_trainer(CONFIG.replace(num_envs=2, learning_rate=0.1))) == "update"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("algorithms/ppo.py", '"""Return', '"""Give', "the fused kernel, with"),
        ("algorithms/ppo.py", "- hparams[", "+ hparams[", "PPO's update has been edited"),
        ("core/sgd.py", "+ _TINY) + step.eps", "+ step.eps**2)", "Adam has been edited"),
    ],
)
def test_info_tells_an_edit_in_a_checkout_from_a_docstring(tmp_path, file, old, new, expected):
    package = shutil.copytree(Path(purejaxppo.__file__).parent, tmp_path / "purejaxppo")
    source = (package / file).read_text()
    assert old in source
    (package / file).write_text(source.replace(old, new))
    command = [sys.executable, "-m", "purejaxppo", "info"]
    assert expected in subprocess.check_output(command, cwd=tmp_path, text=True)
