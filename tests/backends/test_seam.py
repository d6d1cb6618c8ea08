"""A back end that takes a whole update in one foreign call, as a kernel would, fits the seam."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purejaxppo import make_trainer
from purejaxppo.agent.observations import network_inputs
from purejaxppo.backends.base import Optimized, StepMetrics
from purejaxppo.backends.choice import Backends
from purejaxppo.backends.xla import XLABackend
from purejaxppo.util.platforms import shaped_for
from tests.algorithms.numpy_ppo import NumpyPPO
from tests.algorithms.test_ppo import Recorder
from tests.helpers import assert_close, tiny_config

NAMES = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "grad_norm")
CONFIG = tiny_config(Recorder(True), hidden_sizes=(3,), kernel="xla", learning_rate=0.03)


def in_numpy(clip_value, *arguments):
    params, adam, fields, minibatches, hparams = jax.tree.map(
        partial(np.array, dtype=float), arguments
    )
    settings = SimpleNamespace(**hparams, clip_value=clip_value, normalize_obs=False, num_envs=0)
    ppo, rows = NumpyPPO(settings, params, None), []
    ppo.steps, ppo.first_moment, ppo.second_moment = adam
    for indices in minibatches.astype(int):
        minibatch = [field[indices] for field in fields]
        gradient = ppo.gradient(minibatch)
        norm = np.linalg.norm(gradient)
        rows.append([*ppo.terms(*minibatch).values(), norm])
        ppo.adam(gradient * min(1, settings.max_grad_norm / norm), settings.learning_rate)
    adam = ppo.steps, ppo.first_moment, ppo.second_moment
    return jax.tree.map(np.float32, (ppo.params, adam, np.array(rows)))


class OneCall(XLABackend):
    def minibatch_steps(self, loss, *arguments, described_by=None, **options):
        if described_by is None:
            return super().minibatch_steps(loss, *arguments, **options)
        params, state, batch, minibatches, hparams = arguments
        (obs,) = network_inputs(batch.obs, described_by.policy.obs_moments)
        fields = obs, batch.action, batch.log_prob, batch.value, batch.advantage, batch.target
        adam, taken = (state.steps, state.mean, state.mean_square), jnp.ones(len(minibatches))
        params, (steps, mean, square), rows = jax.pure_callback(
            partial(in_numpy, described_by.clip_value),
            (params, adam, jnp.zeros((len(taken), len(NAMES)))),
            *(params, adam, fields, minibatches, hparams),
        )
        state = state.replace(steps=steps, mean=mean, mean_square=square)
        return Optimized(params, state, StepMetrics(NAMES, rows, taken, 0 * taken))


def program(config, monkeypatch, **backends):
    chosen = Backends(
        **{"cpu": XLABackend(), "accelerator": XLABackend()} | backends, description=""
    )
    monkeypatch.setattr("purejaxppo.train.choose_backends", lambda *_: chosen)
    trainer = make_trainer(config)
    return jax.jit(lambda key: trainer.run(trainer.init(key), 2))


def test_one_call_gives_what_plain_jax_does(monkeypatch):
    config = CONFIG.replace(normalize_obs=True, clip_value=True, extra_critic_steps=1)
    plain, called = (
        program(config, monkeypatch, **backends).lower(jax.random.key(0))
        for backends in ({}, {"cpu": OneCall(), "accelerator": OneCall()})
    )
    assert ["callback" in x.as_text() for x in (plain, called)] == [False, True]
    assert_close(*(x.compile()(jax.random.key(0)) for x in (called, plain)), 1e-3, 1e-4)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_each_platform_gets_its_own_back_end(platform, monkeypatch):
    with shaped_for(platform):
        traced = program(CONFIG, monkeypatch, accelerator=OneCall()).trace(jax.random.key(0))
    assert ("pure_callback" in str(traced.jaxpr)) == (platform == "gpu")


def test_another_loss_is_never_taken_for_ppos(monkeypatch):
    config = CONFIG.replace(algorithm="ppo_penalty")
    traced = program(config, monkeypatch, cpu=OneCall()).trace(jax.random.key(0))
    assert "pure_callback" not in str(traced.jaxpr)
