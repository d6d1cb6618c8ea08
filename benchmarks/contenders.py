"""Each library's PPO, set up to do the same work as ours.

The libraries are imported where they are used. Each is optional, and importing gymnax starts JAX,
which the commands must first be able to configure.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.workloads import Workload
from purejaxppo import Config, make_train, make_trainer

PLAYGROUND_EPISODE = 1000  # steps
_MEMORY_SIZE = 64


class Contender(NamedTuple):
    """A library's training function, and the policy that it trains."""

    train: Callable[[Array], Any]  # from a key to one seed's result
    # From that result, an observation, a carry and a key, to an action and the next carry.
    step: Callable[[Any, Array, Any, Array], tuple[Array, Any]]
    initial_carry: Callable[[Any], Any] = lambda result: ()


def mean_returns(env_name: str, contender: Contender, episodes: int) -> Callable[[Any], Array]:
    """Return a function from one seed's result to its mean return, alike for every library."""
    import gymnax

    env, params = gymnax.make(env_name)

    def episode(result: Any, key: Array) -> Array:
        def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            _, total, obs, state, memory, key = carry
            key, action_key, env_key = jax.random.split(key, 3)
            action, memory = contender.step(result, obs, memory, action_key)
            obs, state, reward, terminated, truncated, _ = env.step(env_key, state, action, params)
            return ~(terminated | truncated), total + reward.reshape(()), obs, state, memory, key

        key, reset_key = jax.random.split(key)
        start = (True, 0.0, *env.reset(reset_key, params), contender.initial_carry(result), key)
        return jax.lax.while_loop(lambda carry: carry[0], step, start)[1]

    keys = jax.random.split(jax.random.key(1), episodes)
    return lambda result: jax.vmap(episode, (None, 0))(result, keys).mean()


def purejaxppo(workload: Workload, **changes: Any) -> Contender:
    config = workload.config(**changes)
    trainer = make_trainer(config)
    return Contender(
        make_train(config),
        lambda result, *arguments: trainer.policy(result.state).step(*arguments),
        lambda result: trainer.policy(result.state).initial_carry(),
    )


def flax_module(workload: Workload) -> Contender:
    """Return our trainer with the workload's CNN or GRU written as a user's Flax module."""
    import gymnax

    module = {"cnn": FlaxCNN, "gru": FlaxGRU}[workload.network]
    num_actions = gymnax.make(workload.env)[0].num_actions
    return purejaxppo(workload, network=module(workload, num_actions))


def rejax(workload: Workload) -> Contender:
    """Return Rejax's PPO. Rejax has no recurrent network, so for a GRU it trains its MLP."""
    config = workload.config()
    algorithm = rejax_ppo(
        workload.env,
        workload.steps_per_seed,
        num_envs=config.num_envs,
        num_steps=config.num_steps,
        num_minibatches=config.num_minibatches,
        num_epochs=config.update_epochs,
        learning_rate=config.learning_rate,
        max_grad_norm=config.max_grad_norm,
        ent_coef=config.ent_coef,
        agent_kwargs={"activation": config.activation, "hidden_layer_sizes": config.hidden_sizes},
    )
    if workload.network == "cnn":
        algorithm = _with_convolutions(algorithm, workload)
    return Contender(
        lambda key: algorithm.train(key)[0],
        lambda state, obs, carry, key: (algorithm.make_act(state)(obs, key), carry),
    )


def rejax_ppo(env_name: str, steps: int, **settings: Any) -> Any:
    """Return Rejax's algorithm object, with its evaluation during training off."""
    from rejax import PPO

    env = _rejax_brax(env_name) if env_name.startswith("brax/") else _rejax_gymnax(env_name)
    return PPO.create(
        env=env,
        env_params=env.default_params,
        total_timesteps=steps,
        eval_freq=steps,  # Rejax rounds the budget up to this
        skip_initial_evaluation=True,
        **settings,
    ).replace(eval_callback=lambda *_: ())


def _rejax_gymnax(name: str) -> Any:
    import gymnax
    from gymnax.wrappers import LegacyStepAPIWrapper

    class FiveValueSteps(LegacyStepAPIWrapper):
        def __deepcopy__(self, memo: Any) -> "FiveValueSteps":
            return self  # Rejax copies its environment, and copying a gymnax wrapper never ends

    return FiveValueSteps(gymnax.make(name)[0])


def _rejax_brax(name: str) -> Any:
    from brax.envs import create
    from rejax.compat.brax2gymnax import Brax2GymnaxEnv

    class Brax(Brax2GymnaxEnv):
        """Brax's wrapper restarts an episode from a stored state, so Rejax pays for no resets."""

        step, reset = Brax2GymnaxEnv.step_env, Brax2GymnaxEnv.reset_env

        def __deepcopy__(self, memo: Any) -> "Brax":
            return self

    return Brax(create(name.removeprefix("brax/")))


def _with_convolutions(algorithm: Any, workload: Workload) -> Any:
    """Return Rejax's PPO with the CNN's layers in place of its MLPs."""

    class Actor(type(algorithm.actor)):
        def setup(self) -> None:
            self.features = Layers(workload)
            self.action_logits = nn.Dense(self.action_dim)

    class Critic(nn.Module):
        @nn.compact
        def __call__(self, obs: Array) -> Array:
            return nn.Dense(1)(Layers(workload)(obs))[:, 0]

    actor = algorithm.actor
    actor = Actor(actor.action_dim, actor.hidden_layer_sizes, actor.activation)
    return algorithm.replace(actor=actor, critic=Critic())


def train_sb3(config: Config, seed: int) -> Any:
    """Train Stable-Baselines3's PPO with the settings of `config`, and return its model."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)  # its faster setting for so small a network
    model = PPO(
        "MlpPolicy",
        make_vec_env(config.env.removeprefix("gymnasium/"), config.num_envs, seed=seed),
        learning_rate=config.learning_rate,
        n_steps=config.num_steps,
        batch_size=config.batch_size // config.num_minibatches,
        n_epochs=config.update_epochs,
        ent_coef=config.ent_coef,
        device="cpu",
        seed=seed,
    )
    return model.learn(config.num_updates * config.batch_size)


def brax_ppo(env: Any, **arguments: Any) -> Any:
    """Call Brax's `train` on a Playground task, on one device."""
    from brax.training.agents.ppo import train
    from mujoco_playground import wrapper

    def for_one_device(tree: Any, devices: Any) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(x)[None], tree)

    if not hasattr(jax, "device_put_replicated"):  # Brax calls it, and newer JAX has dropped it
        jax.device_put_replicated = for_one_device
    return train.train(
        env, max_devices_per_host=1, wrap_env_fn=wrapper.wrap_for_brax_training, **arguments
    )


def train_brax(
    env: Any, config: Config, is_privileged: bool, rounds: int, after_round: Callable[..., None]
) -> Any:
    """Train Brax's PPO for `rounds` times the config's steps, and return its parameters."""
    from brax.training.agents.ppo import networks
    from mujoco_playground import wrapper

    class CriticSeesBoth(wrapper.Wrapper):
        """Our critic reads the actor's observation too, and Brax's reads only one entry."""

        def reset(self, rng: Array) -> Any:
            return self._joined(self.env.reset(rng))

        def step(self, state: Any, action: Array) -> Any:
            return self._joined(self.env.step(state, action))

        def _joined(self, state: Any) -> Any:
            both = jnp.concatenate([state.obs["privileged_state"], state.obs["state"]])
            return state.replace(obs={"state": state.obs["state"], "privileged_state": both})

    _, (_, *params), _ = brax_ppo(
        CriticSeesBoth(env) if is_privileged else env,
        num_timesteps=rounds * config.total_timesteps,
        episode_length=PLAYGROUND_EPISODE,
        num_envs=config.num_envs,
        unroll_length=config.num_steps,
        batch_size=config.num_envs // config.num_minibatches,  # Brax counts sequences
        num_minibatches=config.num_minibatches,
        num_updates_per_batch=config.update_epochs,
        learning_rate=config.learning_rate,
        entropy_cost=config.ent_coef,
        discounting=config.gamma,
        gae_lambda=config.gae_lambda,
        clipping_epsilon=config.clip_eps,
        max_grad_norm=config.max_grad_norm,
        normalize_observations=config.normalize_obs,
        network_factory=partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=config.hidden_sizes,
            value_hidden_layer_sizes=config.hidden_sizes,
            value_obs_key="privileged_state" if is_privileged else "state",
            activation=getattr(jax.nn, config.activation),
            distribution_type="normal",
            noise_std_type="log",
        ),
        num_evals=rounds + 1,
        run_evals=False,
        progress_fn=after_round,
    )
    return params


class Layers(nn.Module):
    """A workload's hidden layers in plain Flax, after a convolution if its network is the CNN."""

    workload: Workload

    @nn.compact
    def __call__(self, x: Array) -> Array:
        activation = getattr(nn, self.workload.activation)
        if self.workload.network == "cnn":
            x = activation(nn.Conv(16, (3, 3), padding="VALID")(x))
        x = x.reshape(len(x), -1)
        for size in self.workload.hidden_sizes:
            x = activation(nn.Dense(size)(x))
        return x


class FlaxCNN(nn.Module):
    workload: Workload
    num_actions: int

    @nn.compact
    def __call__(self, obs: Array) -> tuple[Array, Array]:
        actor, critic = Layers(self.workload)(obs), Layers(self.workload)(obs)
        return nn.Dense(self.num_actions)(actor), nn.Dense(1)(critic)


class FlaxGRU(nn.Module):
    workload: Workload
    num_actions: int

    def initial_carry(self) -> list[Array]:
        return [jnp.zeros(_MEMORY_SIZE)] * 2

    @nn.compact
    def __call__(self, obs: Array, carry: list[Array]) -> tuple[Array, Array, list[Array]]:
        carry = [nn.GRUCell(_MEMORY_SIZE)(x, Layers(self.workload)(obs))[0] for x in carry]
        return nn.Dense(self.num_actions)(carry[0]), nn.Dense(1)(carry[1]), carry
