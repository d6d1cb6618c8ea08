"""GAIL (Ho and Ermon, 2016) and AIRL (Fu et al., 2018), whose reward comes from a discriminator.

In each update, the discriminator takes some gradient steps to tell the demonstrations from the
rollout. The rollout is then rewarded for looking like the demonstrations.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purejaxppo.agent.policy import Policy
from purejaxppo.config import Config, built_in_name, checks
from purejaxppo.config.parts import Settings, static, traced
from purejaxppo.core import sgd
from purejaxppo.core.sgd import init_optimizer
from purejaxppo.core.types import Hparams, Metrics, PyTree, TrainState
from purejaxppo.envs import EnvSpec
from purejaxppo.envs.spec import LONG_EPISODE
from purejaxppo.extensions.update import Update
from purejaxppo.loop.validation import check_is_state
from purejaxppo.rewards.archives import digest_of
from purejaxppo.rewards.data import (
    Trajectories,
    Transitions,
    on_device,
    random_steps,
    time_major,
    transitions_at,
)
from purejaxppo.rewards.model import RewardModel, transitions_of
from purejaxppo.rewards.networks import (
    NetworkBuilder,
    check_inputs,
    check_reward_network,
    output,
    with_updated_moments,
)
from purejaxppo.rewards.recording import log_probs
from purejaxppo.rewards.validation import check_suits, check_trajectories
from purejaxppo.train import make_trainer, whole_run
from purejaxppo.util.errors import name_of
from purejaxppo.util.replicas import sum_across

Nets = dict[str, Policy]  # the "reward", and for AIRL the "potential"


@dataclass(frozen=True, eq=False)
class _Adversarial(Settings):
    """The settings that GAIL and AIRL share."""

    part = "reward"

    demonstrations: Trajectories = field(repr=False)
    _: KW_ONLY
    network: Any = "mlp"
    inputs: tuple[str, ...] = static(("obs", "action"), check_inputs)
    hidden_sizes: tuple[int, ...] = static((64, 64), checks.counts)
    steps: int = static(16, checks.count)
    batch_size: int = static(128, checks.count)
    learning_rate: float = traced(2e-4, checks.number(0))

    def __post_init__(self) -> None:
        super().__post_init__()
        check_trajectories(self.demonstrations)
        if self.demonstrations.terminated is None:
            raise ValueError(
                "The demonstrations have no array terminated, and without it the agent would learn "
                "never to end an episode. Give it: whether each trajectory ended by termination."
            )
        check_reward_network("reward.network", self.network)

    def content_digest(self) -> str:
        network = self.network if built_in_name("network", self.network) else name_of(self.network)
        name_as_array = np.array(bytearray(repr(network), "utf-8"))
        return digest_of((on_device(self.demonstrations), name_as_array))


@dataclass(frozen=True, eq=False)
class GAIL(_Adversarial):
    """Generative adversarial imitation learning, to use as `Config.reward`.

    The discriminator is `D = sigmoid(g(s, a))`, and the agent's reward is `-log(1 - D)`.

    Args:
        demonstrations: The expert's `Trajectories`, which must have `terminated`.
        network: The network of `g`: `"mlp"`, `"cnn"`, `CNN(...)` or a custom module.
        inputs: What `g` reads, from `"obs"`, `"action"` and `"next_obs"`.
        hidden_sizes: The sizes of a built-in network's hidden layers.
        steps: The number of Adam steps that the discriminator takes in each update, before it
            computes the rollout's rewards.
        batch_size: The number of transitions that each step draws from the expert, and from the
            agent.
        learning_rate: The discriminator's learning rate, which is not annealed.

    Examples:
        >>> train = make_train(config.replace(reward=rewards.GAIL(demonstrations, steps=4)))
    """

    def make_stage(self, config: Config, env: EnvSpec) -> "_GAILStage":
        return _GAILStage(self, config, env)


@dataclass(frozen=True, eq=False)
class AIRL(_Adversarial):
    """Adversarial inverse reinforcement learning, to use as `Config.reward`.

    The discriminator's logit is `g(s) + gamma * h(s') - h(s) - log pi(a|s)`, and that is also the
    agent's reward. `g` is the learned reward, and the potential `h` absorbs reward shaping.

    Args:
        demonstrations: The expert's `Trajectories`, which must have `terminated`.
        network: The network of `g` and `h`: `"mlp"`, `"cnn"`, `CNN(...)` or a custom module. With
            a custom module for `g`, `h` is an MLP.
        inputs: What `g` reads, from `"obs"`, `"action"` and `"next_obs"`. By default, only `"obs"`.
        hidden_sizes: The sizes of a built-in network's hidden layers.
        steps: The number of Adam steps that the discriminator takes in each update, before it
            computes the rollout's rewards.
        batch_size: The number of transitions that each step draws from the expert, and from the
            agent.
        learning_rate: The discriminator's learning rate, which is not annealed.

    Examples:
        >>> train = make_train(config.replace(reward=rewards.AIRL(demonstrations)))
    """

    _: KW_ONLY
    # Given the action too, `g` can copy the expert's policy, and is then no use as a reward.
    inputs: tuple[str, ...] = static(("obs",), check_inputs)

    def make_stage(self, config: Config, env: EnvSpec) -> "_GAILStage":
        if config.traits.has_q_values:
            raise ValueError("AIRL needs a policy's probabilities, and Q-learning learns none.")
        return _AIRLStage(self, config, env)


class Discriminator(NamedTuple):
    """The state of GAIL or AIRL."""

    model: RewardModel
    others: Nets  # AIRL's potential
    opt_state: PyTree
    counts: Array  # the terminations and the steps in all rollouts so far


class _GAILStage:
    """The extension that trains the discriminator, and replaces the rollout's rewards."""

    is_positive = True

    def __init__(self, settings: _Adversarial, config: Config, env: EnvSpec) -> None:
        check_suits(settings.demonstrations, env)
        self._settings, self._config = settings, config
        self._horizon = env.time_limit or LONG_EPISODE
        self._builders = {
            "reward": NetworkBuilder(
                config, env, settings.inputs, settings.network, settings.hidden_sizes
            )
        }

    def logits(self, nets: Nets, steps: Transitions, hparams: Hparams) -> Array:
        """Return the log odds that each step is the expert's."""
        return output(nets["reward"], steps)

    def init(self, update: Update) -> dict[str, Any]:
        every = time_major(on_device(self._settings.demonstrations))
        nets = {
            name: builder.build(jax.random.fold_in(update.key, index), *every)
            for index, (name, builder) in enumerate(self._builders.items())
        }
        opt_state = init_optimizer("adam", _weights(nets), update.hparams["reward.learning_rate"])
        model = RewardModel(nets.pop("reward"), jnp.float32(0), positive=self.is_positive)
        return {"state": Discriminator(model, nets, opt_state, jnp.zeros(2, jnp.float32))}

    def after_rollout(self, update: Update) -> dict[str, Any]:
        state, hparams = update.state, dict(update.hparams)
        actor, policy = update.action_distribution, update.fast_policy
        data, played = on_device(self._settings.demonstrations), transitions_of(update)
        # Use the action as the environment received it, since that is all the expert's data has.
        played["log_prob"] = policy.actions.log_prob_in_env(actor, played["action"])
        nets = {"reward": state.model.net, **state.others}
        nets = {name: with_updated_moments(net, played) for name, net in nets.items()}

        def loss(weights: PyTree, sides: tuple[Transitions, Transitions]) -> tuple[Array, Metrics]:
            agent, expert = (self.logits(_with_weights(nets, weights), x, hparams) for x in sides)
            error = (jax.nn.softplus(agent) + jax.nn.softplus(-expert)) / 2
            return error, {"error": error}

        sides, indices = self._minibatches(played, data, policy, update.key)
        settings = {
            "learning_rate": hparams["reward.learning_rate"],
            "max_grad_norm": jnp.float32(jnp.inf),
        }
        optimizer = sgd.Optimizer("adam", _weights(nets))
        fitted = sgd.descend(loss, optimizer, state.opt_state, sides, indices, settings)
        nets = _with_weights(nets, fitted.params)

        added = jnp.array([update.terminated.sum(), update.terminated.size], jnp.float32)
        counts = state.counts + sum_across(added)
        bonus = self._termination_reward(data, counts[0] / counts[1], hparams["gamma"])
        rewards = self._as_reward(self.logits(nets, played, hparams)) + bonus * update.terminated
        model = state.model.replace(net=nets.pop("reward"), termination_reward=bonus)
        metrics = {
            "learned_reward": update.mean(rewards),
            "discriminator_loss": fitted.metrics.summary()["error"],
        }
        state = Discriminator(model, nets, fitted.opt_state, counts)
        return {"reward": rewards, "state": state, "metrics": metrics}

    def _as_reward(self, logits: Array) -> Array:
        return jax.nn.softplus(logits) if self.is_positive else logits

    def _termination_reward(self, data: Trajectories, agent_rate: Array, gamma: Array) -> Array:
        """Return the value of the absorbing state after a termination (Kostrikov et al., 2019).

        Without it, the sign of the rewards alone would decide whether the agent ends its episodes.
        That state's optimal logit needs no network: it is the log ratio of how often the expert and
        the agent terminate.
        """
        assert data.terminated is not None
        unseen = 0.5 / data.lengths.sum()  # smoothing, in case either side never terminates
        logit = jnp.log(
            (data.terminated.sum() / data.lengths.sum() + unseen) / (agent_rate + unseen)
        )
        bonus = self._as_reward(logit) * jnp.minimum(gamma / (1 - gamma), self._horizon)
        return bonus.astype(jnp.float32)

    def _minibatches(
        self, played: Transitions, data: Trajectories, policy: Policy, key: Array
    ) -> tuple[PyTree, Array]:
        """Return equally many steps of the agent and of the expert, and minibatch indices."""
        count = self._settings.steps * self._settings.batch_size
        agent_key, expert_key = jax.random.split(key)
        rows = jax.random.randint(agent_key, (count,), 0, played["ended"].size)
        index, time = random_steps(data, expert_key, count)
        expert = transitions_at(data, index, time)
        if policy.network.recurrent:
            expert["log_prob"] = log_probs(policy, time_major(data)[0])[time, index]
        else:
            expert["log_prob"] = log_probs(policy, expert)
        played = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[rows], played)
        return (played, expert), jnp.arange(count).reshape(self._settings.steps, -1)


class _AIRLStage(_GAILStage):
    """GAIL's extension, with AIRL's potential and logit."""

    is_positive = False

    def __init__(self, settings: _Adversarial, config: Config, env: EnvSpec) -> None:
        super().__init__(settings, config, env)
        # The potential reads one observation, which a custom module may not be built for.
        network = settings.network if built_in_name("network", settings.network) else "mlp"
        self._builders["potential"] = NetworkBuilder(
            config, env, ["obs"], network, settings.hidden_sizes
        )

    def logits(self, nets: Nets, steps: Transitions, hparams: Hparams) -> Array:
        stops = steps["terminated" if self._config.bootstrap_truncation else "ended"]
        later = jnp.where(stops, 0, output(nets["potential"], {"obs": steps["next_obs"]}))
        shaping = hparams["gamma"] * later - output(nets["potential"], steps)
        return jnp.asarray(output(nets["reward"], steps) + shaping - steps["log_prob"])


def _weights(nets: Nets) -> PyTree:
    return {name: net.params for name, net in nets.items()}


def _with_weights(nets: Nets, weights: PyTree) -> Nets:
    return {name: net.replace(params=weights[name]) for name, net in nets.items()}


def imitate(
    config: Config | Mapping[str, Any], key: Array, hparams: Mapping[str, Any] | None = None
) -> tuple[Policy, RewardModel, Metrics]:
    """Train an agent from demonstrations, with GAIL or AIRL.

    Args:
        config: A `Config` or a mapping, whose `reward` is `GAIL(...)` or `AIRL(...)`.
        key: One random key.
        hparams: Overrides of the config's traced numbers, as for `Trainer.init`.

    Returns:
        `(policy, reward_model, metrics)`: the trained `Policy`, the learned `RewardModel`, and the
        metrics, each of shape `[config.num_updates]`.

    Examples:
        >>> imitating = config.replace(reward=rewards.GAIL(demonstrations))
        >>> agent, reward, metrics = jax.jit(lambda key: rewards.imitate(imitating, key))(key)
        >>> metrics["discriminator_loss"].shape
        (2,)
    """
    trainer = make_trainer(config)
    if not isinstance(trainer.config.reward, GAIL | AIRL):
        raise ValueError("imitate needs a config with reward=GAIL(...) or reward=AIRL(...).")
    state, metrics = whole_run(trainer, key, hparams, None)
    return trainer.policy(state), learned_reward(state), metrics


def learned_reward(state: TrainState) -> RewardModel:
    """Take the learned reward out of a training state.

    Args:
        state: A `TrainState` of a config whose `reward` is `GAIL(...)` or `AIRL(...)`.

    Returns:
        The `RewardModel` as it has been learned so far.

    Examples:
        >>> imitator = make_trainer(config.replace(reward=rewards.AIRL(demonstrations)))
        >>> rewards.learned_reward(jax.jit(imitator.init)(key))(obs=jnp.zeros(4)).shape
        ()
    """
    check_is_state(state)
    if not isinstance(stage := state.extensions.common.get("reward"), Discriminator):
        raise ValueError("This state was not trained with reward=GAIL(...) or reward=AIRL(...).")
    return stage.model
