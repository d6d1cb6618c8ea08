"""The containers that pass between the parts of the trainer."""

from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from jax import Array

from purejaxppo.core.normalize import Moments
from purejaxppo.util.intervals import Estimate, share_of
from purejaxppo.util.summaries import aligned, brief, count_in, shape_of

PyTree = Any
Params = dict[str, PyTree]
Hparams = dict[str, Array]
Metrics = dict[str, Array]
Flat = tuple[Array, ...]  # an observation: each of its arrays as a vector
ObsMoments = tuple[Moments | None, ...]  # for each of those arrays, if it is normalised

# Every run reports these metrics, as NaN if its algorithm has no such thing.
OPTIONAL_METRICS = (
    "approx_kl",
    "clip_fraction",
    "entropy",
    "explained_variance",
    "policy_loss",
    "value_loss",
)


class ActorOutput(NamedTuple):
    """The parameters of the actor's action distribution."""

    location: Array  # logits for discrete actions, the mean for continuous ones
    log_std: Array | None  # continuous actions only
    q_values: Array | None = None  # that the logits were made from, in Q-learning


class Outputs(NamedTuple):
    """A network's outputs for a batch of observations."""

    actor: ActorOutput
    value: Array
    carry: PyTree  # its memory after them
    extra: PyTree = None  # whatever else a user's module returns


class Rollout(NamedTuple):
    """Transitions, each of shape `[num_steps, num_envs, ...]`."""

    obs: Flat
    action: Array  # as sampled, before it was fitted to the environment's bounds
    log_prob: Array
    actor: ActorOutput
    reward: Array
    terminated: Array
    truncated: Array
    next_obs: Flat  # what the step led to, before any reset; valid if it ended, or is the last
    first_carry: PyTree  # the network's memory before the first step, `[num_envs, ...]`
    counted: Array | None = None  # in REINFORCE, the steps of each environment's first episode
    info: dict[str, Array] | None = None  # the entries that `Config.log_info` names
    side: Array | None = None  # in a game, 1 where the first player moved and -1 for the second
    next_side: Array | None = None  # likewise, for whoever is to move next
    episode_params: dict[str, PyTree] | None = None  # the drawn ones, if an extension chooses them
    cut: Array | None = None  # where `Config.stagger_resets` has truncated an episode
    at_training_limit: Array | None = None  # where `Config.training_time_limit` has
    # In a game of hidden information, the reward and the value that bootstrap the player who is
    # not to move after the last step. Each is `[1, num_envs]`.
    waiting_player: tuple[Array, Array] | None = None

    @property
    def ended(self) -> Array:
        return self.terminated | self.truncated

    @property
    def completed(self) -> Array:
        """Mark the ends of the episodes that the metrics count."""
        ended = self.ended if self.counted is None else self.ended & self.counted
        return ended if self.cut is None else ended & ~self.cut

    def final(self, bootstrap_truncation: bool) -> Array:
        """Mark the steps after which nothing more is earned."""
        if bootstrap_truncation:
            return self.terminated
        # A limit that holds only in training is never the task's own end.
        early = self.at_training_limit
        return self.completed if early is None else self.completed & ~early

    def discount(self, gamma: Array) -> Array:
        """In a game, what the opponent goes on to earn counts against the player who moved."""
        return gamma if self.side is None else gamma * self.side * self.next_side  # type: ignore[operator]


class Targets(NamedTuple):
    """What is estimated for each step of a rollout. Every array is `[num_steps, num_envs]`."""

    advantage: Array
    target: Array  # for the critic
    value: Array | None = None  # the critic's, before the update
    weight: Array | None = None  # with mean 1, if the steps don't all count the same


class Batch(NamedTuple):
    """The samples that an update learns from. They are on the first axis of every array.

    A sample is one step. For a recurrent network it is one environment's whole sequence, with the
    steps on the second axis. The compiler drops the arrays that a loss doesn't read.
    """

    obs: Flat
    action: Array
    log_prob: Array
    actor: ActorOutput  # the distribution that the action was drawn from
    advantage: Array
    target: Array
    value: Array | None = None
    weight: Any = None
    ended: Array | None = None  # for sequences only, as is the next
    first_carry: PyTree = ()
    data: PyTree = None  # for the losses of extensions

    @property
    def size(self) -> int:
        return len(self.advantage)

    def transposed(self) -> "Batch":
        """Swap the sequence and time axes, if it has them. A network's inputs are time-major."""
        if self.ended is None:
            return self
        swapped: Batch = jax.tree.map(lambda x: x.swapaxes(0, 1), self._replace(first_carry=()))
        return swapped._replace(first_carry=self.first_carry)


class AdamState(struct.PyTreeNode):
    """Adam's count of steps and its two moments, each as one vector over all parameters."""

    steps: Array
    mean: Array
    mean_square: Array
    # The path and shape of each parameter in those vectors, so that files can name the pieces.
    layout: tuple[tuple[str, tuple[int, ...]], ...] = struct.field(pytree_node=False, repr=False)


class RewardPeak(NamedTuple):
    """The largest reward in the return moments, and when to forget it. See `spikes.py`."""

    size: Array
    quiet: Array  # how many quiet rollouts there have been in a row
    patience: Array  # how many there may be before the moments start afresh


class EnvBatch(NamedTuple):
    """The parallel environments between two rollouts."""

    obs: Flat
    state: PyTree
    pool: PyTree = None  # the starts that are kept for them, if any: see `envs/pools.py`
    delayed: PyTree = None  # the actions that `action_delay` is holding back
    rival: PyTree = None  # the seats and memories of any opponents: see `loop/opponents.py`


class EpisodeLog(NamedTuple):
    """Totals of the episodes under way, and the means last reported for finished ones."""

    returns: Array
    discounted_returns: Array
    lengths: Array
    mean_return: Array
    mean_length: Array


class ExtensionStates(NamedTuple):
    """What the extensions keep between updates, in two dicts with an entry for each extension."""

    common: Any
    by_env: Any  # with the environments on the first axis


class Configured(struct.PyTreeNode):
    """What a state's config said, so that a later config's changes can be told from overrides."""

    hparams: Hparams
    env_params: PyTree
    # The settings that decide what the parameters mean, as pairs of a name and its value in JSON.
    policy_settings: tuple[tuple[str, str], ...] = struct.field(pytree_node=False)
    facts: Array  # for plots of a result: see `loop/facts.py`


class TrainState(struct.PyTreeNode):
    """A pytree of all that a run carries between updates. Change it with `.replace`.

    The fields that are not listed here are private, and may change.

    Attributes:
        params: The network's layers, under the keys `"actor"`, `"critic"` and `"shared"`. Those of
            extensions are under `"extensions"`.
        hparams: A float32 scalar for each traced number.
        env_params: The environment's parameters. A dict put here overrides the config's.

    Examples:
        >>> slower = state.replace(hparams={**state.hparams, "learning_rate": 1e-4})
        >>> slower.params["actor"]["output"]["kernel"].shape
        (64, 2)
    """

    params: Params
    hparams: Hparams
    env_params: PyTree
    obs_moments: ObsMoments | None
    return_moments: Moments | None
    reward_peak: RewardPeak | None
    envs: EnvBatch
    carry: PyTree
    episodes: EpisodeLog
    opt_state: PyTree
    critic_opt_state: PyTree  # for `extra_critic_steps`
    algorithm_state: PyTree  # whatever else the algorithm keeps
    extensions: ExtensionStates
    configured: Configured
    key_data: Array
    update_index: Array  # updates, not steps: int32 ends at 2.1e9

    def __repr__(self) -> str:
        rows = {name: brief(value) for name, value in _entries(self.hparams).items()}
        return f"TrainState({describe_agents(self)}, with these hparams:\n{aligned(rows)}\n)"


def describe_agents(state: TrainState) -> str:
    """Say in one line how many agents a state holds, and how far they have trained."""
    axes = shape_of(state.update_index)
    agents = f"agents of shape {axes}" if axes else "one agent"
    size = count_in(state.params, axes)
    return f"{agents}, {size:,} parameters, updates: {brief(state.update_index)}"


def describe_result(name: str, state: TrainState, metrics: Metrics) -> str:
    """Return a result's `repr`, with each metric's last value as a mean and a range over agents."""
    rows = {name: brief(value, (..., -1)) for name, value in _entries(metrics).items()}
    shape = next(map(shape_of, _entries(metrics).values()), ())
    agents = describe_agents(state) if isinstance(state, TrainState) else brief(state)
    return (
        f"{name}(\n  state: {agents}\n  metrics, each of shape {shape}, at the last update:\n"
        f"{aligned(rows, indent='    ')}\n)"
    )


def _entries(values: Any) -> dict[str, Any]:
    """Return a dict's entries. A tree of shardings or axes may have one value in its place."""
    return values if isinstance(values, dict) else {}


class TrainResult(NamedTuple):
    """What training returns. `vmap` adds its axes in front of every array.

    Attributes:
        state: The `TrainState` after the last update.
        metrics: For each name in `docs/metrics.md`, an array `[num_updates]`.

    Examples:
        >>> state, metrics = jax.jit(make_train(config))(key)
        >>> metrics["entropy"].shape
        (2,)
    """

    state: TrainState
    metrics: Metrics

    def __repr__(self) -> str:
        return describe_result("TrainResult", self.state, self.metrics)

    def __getitem__(self, key: Any) -> Any:
        """PureJaxRL's result is a dict, so `out["metrics"]` works too."""
        if not isinstance(key, str):
            return tuple.__getitem__(self, key)
        if key not in self._fields:
            raise KeyError(f"The result has no {key!r}. Use out.state.params and out.metrics.")
        return getattr(self, key)


class EpisodeStats(NamedTuple):
    """The outcomes of evaluated episodes.

    Attributes:
        returns: `[num_episodes]`, undiscounted and in raw reward units.
        lengths: `[num_episodes]`, in steps.

    Examples:
        >>> returns, lengths = trainer.evaluate(state, key, num_episodes=8)
        >>> bool((returns == lengths).all())  # CartPole pays 1 for each step
        True
    """

    returns: Array
    lengths: Array

    def __repr__(self) -> str:
        rows = {"returns": brief(self.returns), "lengths": brief(self.lengths)}
        return f"EpisodeStats(of shape {shape_of(self.returns)}:\n{aligned(rows)}\n)"

    def win_rate(self) -> Estimate:
        """Return the share of all the episodes whose return is above 0. A draw is no win.

        Returns:
            `(estimate, low, high)`, with Wilson's 95% interval. It takes the episodes to be
            independent, which greedy games with no chance in them are not.
        """
        return share_of(np.asarray(self.returns) > 0)
