"""Recycle dormant neurons (ReDo; Sokar et al., 2023), as an extension.

A ReLU that is off for every input gets no gradient, and is lost for good. Now and then, such a
neuron gets new input weights, output weights of 0, and a fresh state in the optimiser.

    python examples/redo.py
"""

from dataclasses import dataclass
from itertools import pairwise

import jax
import jax.numpy as jnp

from purejaxppo import Config, Update, make_train


@dataclass(frozen=True)
class ReDo:
    """For an MLP whose actor and critic share no layers."""

    threshold: float = 0.025  # of a neuron's mean activity, over its layer's
    every: int = 10  # updates

    def after_update(self, update: Update) -> dict:
        params = jax.tree.map(lambda x: x, update.policy.params)  # a copy, to edit
        recycled = jax.tree.map(lambda x: jnp.zeros(x.shape, bool), params)
        is_due, key, shares = (update.index + 1) % self.every == 0, update.key, []
        for part in ("actor", "critic"):
            layers, masks, outputs = params[part], recycled[part], update.activations[part]
            for name, following in pairwise([*outputs, "output"]):
                activity = update.mean(jnp.abs(outputs[name]))
                is_dormant = activity <= self.threshold * activity.mean()
                shares.append(is_dormant.mean())
                chosen = is_dormant & is_due

                key, layer_key = jax.random.split(key)
                kernel, bias = layers[name]["kernel"], layers[name]["bias"]
                fresh = jax.nn.initializers.he_normal()(layer_key, kernel.shape)
                # Weights from a neuron that has just been recycled stay at 0.
                fresh = jnp.where(masks[name]["kernel"], 0, fresh)
                layers[name]["kernel"] = jnp.where(chosen, fresh, kernel)
                layers[name]["bias"] = jnp.where(chosen, 0, bias)
                onward = layers[following]["kernel"]
                layers[following]["kernel"] = jnp.where(chosen[:, None], 0, onward)

                masks[name]["kernel"] |= chosen
                masks[name]["bias"] |= chosen
                masks[following]["kernel"] |= chosen[:, None]
        return {
            "policy": update.policy.replace(params=params),
            "reset_optimizer": recycled,
            "metrics": {"dormant": jnp.mean(jnp.array(shares))},
        }


# A learning rate this high kills neurons.
config = Config(env="Acrobot-v1", activation="relu", learning_rate=0.02, total_timesteps=200_000)

if __name__ == "__main__":
    keys = jax.random.split(jax.random.key(0), 8)
    for name, redo in {"Only counting": ReDo(every=10**9), "Recycling": ReDo()}.items():
        metrics = jax.jit(jax.vmap(make_train(config.replace(extensions=[redo]))))(keys).metrics
        dormant, returns = (jnp.nanmean(metrics[x][:, -10:]) for x in ("dormant", "episode_return"))
        print(f"{name}: {dormant:.0%} of the neurons are dormant, and the return is {returns:.0f}.")
