"""Updates of any shape, as the trainer would hand them to the kernel."""

from unittest.mock import patch

import jax
import jax.numpy as jnp

from purejaxppo import make_trainer
from purejaxppo.backends.choice import Plan
from purejaxppo.backends.gpu import steps
from purejaxppo.util.platforms import tracing_for
from tests.helpers import tiny_config
from tests.probes import box, discrete


class Sized:
    """Noise of a given size. `kind` is "discrete", "masked" or "gaussian"."""

    auto_reset = False

    def __init__(self, inputs=4, outputs=2, kind="discrete"):
        self.inputs, self.outputs, self.kind = inputs, outputs, kind

    def observation_space(self, params):
        masks = {"action_mask": box(0, 1, (self.outputs,))} if self.kind == "masked" else {}
        return {"x": box(-jnp.inf, jnp.inf, (self.inputs,))} | masks

    def action_space(self, params):
        return box(-1, 1, (self.outputs,)) if self.kind == "gaussian" else discrete(self.outputs)

    def reset(self, key, params):
        noise = jax.random.normal(key, (self.inputs + self.outputs,))
        masks = {"action_mask": noise[self.inputs :] > 0} if self.kind == "masked" else {}
        return {"x": noise[: self.inputs]} | masks, 0

    def step(self, key, time, action, params):
        obs, _ = self.reset(key, params)
        return obs, time + 1, jnp.sum(action) * obs["x"][0], obs["x"][0] > 1, time >= 5, {}


def kernel_trainer(config):
    """It has the GPU's back end, whatever this machine's compilers and devices are."""
    trainer = make_trainer(config.replace(kernel="xla"))
    trainer.backend._plans["gpu"] = Plan("update", None, "triton")
    return trainer


def traced_update(env, **changes):
    """Return the `TritonUpdate`, and the shapes of its `Inputs`."""
    trainer = kernel_trainer(tiny_config(env, total_timesteps=10**6, **changes))
    with patch.object(steps, "chosen_at_lowering", wraps=steps.chosen_at_lowering) as spy:
        jax.eval_shape(
            tracing_for("gpu")(lambda x: trainer.run(trainer.init(x), 1)), jax.random.key(0)
        )
    plain, *_, inputs = spy.call_args.args
    return plain.__self__, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
