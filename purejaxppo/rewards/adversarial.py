"""GAIL (Ho and Ermon, 2016) and AIRL (Fu et al., 2018): a discriminator is the reward.

At each update it takes some steps towards telling the demonstrations from the rollout, and then
rewards the rollout for looking like them.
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
    Blueprint,
    check_inputs,
    check_reward_network,
    output,
    with_more_moments,
)
from purejaxppo.rewards.recording import log_probs
from purejaxppo.rewards.validation import check_suits, check_trajectories
from purejaxppo.train import make_trainer, whole_run
from purejaxppo.util.errors import name_of
from purejaxppo.util.replicas import sum_across

Nets = dict[str, Policy]  # the "reward", and for AIRL the "potential"


@dataclass(frozen=True, eq=False)
class _Adversarial(Settings):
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
                "to avoid every end. Say for each trajectory whether it ended the task."
            )
        check_reward_network("reward.network", self.network)

    def content_digest(self) -> str:
        network = self.network if built_in_name("network", self.network) else name_of(self.network)
        return digest_of(
            (on_device(self.demonstrations), np.array(bytearray(repr(network), "utf-8")))
        )


@dataclass(frozen=True, eq=False)
class GAIL(_Adversarial):
    """As `Config.reward`, a discriminator's logit is `g(s, a)`, and the reward `-log(1 - D)`.

    Args:
        demonstrations: The expert's `Trajectories`, with `terminated`.
        network: The discriminator's, as for `fit_reward_model`.
        inputs: What `g` reads, of `"obs"`, `"action"` and `"next_obs"`.
        hidden_sizes: Its hidden layers.
        steps: Its steps of Adam in each update, before the rollout is rewarded.
        batch_size: The transitions that each step takes from either side.
        learning_rate: Its rate, which is not annealed.

    Examples:
        >>> train = make_train(config.replace(reward=rewards.GAIL(demonstrations, steps=4)))
    """

    def make_stage(self, config: Config, env: EnvSpec) -> "_GAILStage":
        return _GAILStage(self, config, env)


@dataclass(frozen=True, eq=False)
class AIRL(_Adversarial):
    """As `Config.reward`, logit and reward are both `g(s) + gamma * h(s') - h(s) - log pi(a | s)`.

    `g` is the learned reward, and `h` takes up what only shapes it. With your own network for `g`,
    `h` is an MLP.

    Args:
        demonstrations: As for `GAIL`, as are the other arguments.
        inputs: What `g` reads. By default it is only `"obs"`.

    Examples:
        >>> train = make_train(config.replace(reward=rewards.AIRL(demonstrations)))
    """

    _: KW_ONLY
    # With the action too, `g` can copy the expert's policy, and then it teaches no new agent.
    inputs: tuple[str, ...] = static(("obs",), check_inputs)

    def make_stage(self, config: Config, env: EnvSpec) -> "_GAILStage":
        if config.traits.has_q_values:
            raise ValueError("AIRL needs a policy's probabilities, and Q-learning learns none.")
        return _AIRLStage(self, config, env)


class Discriminator(NamedTuple):
    model: RewardModel
    others: Nets
    opt_state: PyTree
    counts: Array  # of the terminations in all rollouts so far, and of their steps


class _GAILStage:
    is_positive = True

    def __init__(self, settings: _Adversarial, config: Config, env: EnvSpec) -> None:
        check_suits(settings.demonstrations, env)
        self._settings, self._config = settings, config
        self._horizon = env.time_limit or LONG_EPISODE
        self._blueprints = {
            "reward": Blueprint(
                config, env, settings.inputs, settings.network, settings.hidden_sizes
            )
        }

    def logits(self, nets: Nets, steps: Transitions, hparams: Hparams) -> Array:
        """Return the log odds that each step is the expert's."""
        return output(nets["reward"], steps)

    def init(self, update: Update) -> dict[str, Any]:
        every = time_major(on_device(self._settings.demonstrations))
        nets = {
            name: blueprint.build(jax.random.fold_in(update.key, index), *every)
            for index, (name, blueprint) in enumerate(self._blueprints.items())
        }
        opt_state = init_optimizer("adam", _weights(nets), update.hparams["reward.learning_rate"])
        model = RewardModel(nets.pop("reward"), jnp.float32(0), _positive=self.is_positive)
        return {"state": Discriminator(model, nets, opt_state, jnp.zeros(2, jnp.float32))}

    def after_rollout(self, update: Update) -> dict[str, Any]:
        (model, others, opt_state, counts), hparams = update.state, dict(update.hparams)
        actor, policy = update.action_distribution, update.fast_policy
        data, played = on_device(self._settings.demonstrations), transitions_of(update)
        # Of the action as it was carried out, since no more is known of the expert's.
        played["log_prob"] = policy.actions.log_prob_in_env(actor, played["action"])
        nets = {"reward": model._net, **others}
        nets = {name: with_more_moments(net, played) for name, net in nets.items()}

        def loss(weights: PyTree, sides: tuple[Transitions, Transitions]) -> tuple[Array, Metrics]:
            fake, real = (self.logits(_with_weights(nets, weights), x, hparams) for x in sides)
            error = (jax.nn.softplus(fake) + jax.nn.softplus(-real)) / 2
            return error, {"error": error}

        sides, indices = self._minibatches(played, data, policy, update.key)
        optimizer = sgd.Optimizer("adam", _weights(nets))
        fitted = sgd.descend(loss, optimizer, opt_state, sides, indices, _of_optimiser(hparams))
        nets, opt_state = _with_weights(nets, fitted.params), fitted.opt_state

        added = jnp.array([update.terminated.sum(), update.terminated.size], jnp.float32)
        counts += sum_across(added)
        paid = self._termination_reward(data, counts[0] / counts[1], hparams["gamma"])
        rewards = self._as_reward(self.logits(nets, played, hparams)) + paid * update.terminated
        model = model.replace(_net=nets.pop("reward"), _termination_reward=paid)
        metrics = {
            "learned_reward": update.mean(rewards),
            "discriminator_loss": fitted.metrics.summary()["error"],
        }
        state = Discriminator(model, nets, opt_state, counts)
        return {"reward": rewards, "state": state, "metrics": metrics}

    def _as_reward(self, logits: Array) -> Array:
        return jax.nn.softplus(logits) if self.is_positive else logits

    def _termination_reward(self, data: Trajectories, agent_rate: Array, gamma: Array) -> Array:
        """Return the value of the absorbing state that follows (Kostrikov et al., 2019).

        Without it, the rewards' sign alone would decide whether to end an episode. Its best logit
        needs no network: it is the log ratio of how often the expert and the policy get there.
        """
        assert data.terminated is not None
        unseen = 0.5 / data.lengths.sum()  # a rate too low to show in the demonstrations
        logit = jnp.log(
            (data.terminated.sum() / data.lengths.sum() + unseen) / (agent_rate + unseen)
        )
        paid = self._as_reward(logit) * jnp.minimum(gamma / (1 - gamma), self._horizon)
        return paid.astype(jnp.float32)

    def _minibatches(
        self, played: Transitions, data: Trajectories, policy: Policy, key: Array
    ) -> tuple[PyTree, Array]:
        """Draw as many of the expert's steps as of the policy's."""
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
    is_positive = False

    def __init__(self, settings: _Adversarial, config: Config, env: EnvSpec) -> None:
        super().__init__(settings, config, env)
        # A user's own module may need more than one observation.
        network = settings.network if built_in_name("network", settings.network) else "mlp"
        self._blueprints["potential"] = Blueprint(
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


def _of_optimiser(hparams: Hparams) -> Hparams:
    return {"learning_rate": hparams["reward.learning_rate"], "max_grad_norm": jnp.float32(jnp.inf)}


def imitate(
    config: Config | Mapping[str, Any], key: Array, hparams: Mapping[str, Any] | None = None
) -> tuple[Policy, RewardModel, Metrics]:
    """Train by inverse RL, and return the policy, the learned reward and the metrics.

    Args:
        config: Its `reward` is `GAIL(...)` or `AIRL(...)`.
        key: One random key.
        hparams: As for `Trainer.init`.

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
    """Return the `RewardModel` that GAIL or AIRL has learned so far.

    Args:
        state: A `TrainState` of a config with one of them.

    Examples:
        >>> imitator = make_trainer(config.replace(reward=rewards.AIRL(demonstrations)))
        >>> rewards.learned_reward(jax.jit(imitator.init)(key))(obs=jnp.zeros(4)).shape
        ()
    """
    check_is_state(state)
    if not isinstance(known := state.extensions.common.get("reward"), Discriminator):
        raise ValueError("This state was not trained with reward=GAIL(...) or reward=AIRL(...).")
    return known.model
