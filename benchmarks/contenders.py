"""Each library's training function for a workload, and its trained policy."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnax
import jax
from jax import Array

from benchmarks import modules, workloads
from benchmarks.legacy import for_rejax
from benchmarks.workloads import Workload
from purejaxppo import Policy, make_train, make_trainer


class Contender(NamedTuple):
    train: Callable[[Array], Any]  # from a key to one seed's result
    # From that result, an observation, a carry and a key, to an action and the next carry.
    step: Callable[[Any, Array, Any, Array], tuple[Array, Any]]
    initial_carry: Callable[[Any], Any] = lambda result: ()


def purejaxppo(workload: Workload, **changes: Any) -> Contender:
    config = workload.config().replace(**changes)

    def policy(result: Any) -> Policy:
        return make_trainer(config).policy(result.state)

    return Contender(
        make_train(config),
        lambda result, *arguments: policy(result).step(*arguments),
        lambda result: policy(result).initial_carry(),
    )


def flax_module(workload: Workload) -> Contender:
    module = {"cnn": modules.FlaxCNN, "gru": modules.FlaxGRU}[workload.network]
    num_actions = gymnax.make(workload.env)[0].num_actions
    return purejaxppo(workload, network=module(workload.activation, num_actions))


def rejax(workload: Workload) -> Contender:
    from rejax import PPO

    env, env_params = for_rejax(workload.env)
    algorithm = PPO.create(
        env=env,
        env_params=env_params,
        total_timesteps=workload.steps_per_seed,
        eval_freq=workload.steps_per_seed,  # Rejax rounds the budget up to this
        skip_initial_evaluation=True,
        num_envs=workload.num_envs,
        num_steps=workload.num_steps,
        num_minibatches=workload.num_minibatches,
        num_epochs=workloads.EPOCHS,
        learning_rate=workloads.LEARNING_RATE,
        max_grad_norm=workloads.MAX_GRAD_NORM,
        ent_coef=workloads.ENT_COEF,
        agent_kwargs={
            "activation": workload.activation,
            "hidden_layer_sizes": workload.hidden_sizes,
        },
    ).replace(eval_callback=lambda *_: ())
    if workload.network == "cnn":
        algorithm = modules.with_convolutions(algorithm, workload.activation)
    return Contender(
        lambda key: algorithm.train(key)[0],
        lambda state, obs, carry, key: (algorithm.make_act(state)(obs, key), carry),
    )


def contenders_for(workload: Workload) -> dict[str, Callable[[Workload], Contender]]:
    """The last one is the peer."""
    ours = {"purejaxppo": purejaxppo, "kernel=xla": partial(purejaxppo, kernel="xla")}
    if workload.network == "mlp":
        return ours | {"rejax": rejax}
    peer = "rejax" if workload.network == "cnn" else "rejax, MLP"  # it has no recurrent network
    return ours | {"Flax module": flax_module, peer: rejax}


def mean_return(contender: Contender, workload: Workload, results: Any) -> float:
    """The mean over seeds of 64 episodes with sampled actions, played alike for every library."""
    env, params = gymnax.make(workload.env)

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

    keys = jax.random.split(jax.random.key(1), (workload.seeds, 64))
    play = jax.jit(workload.over_seeds(jax.vmap(episode, (None, 0))))
    return float(play(results, keys[0] if workload.seeds == 1 else keys).mean())
