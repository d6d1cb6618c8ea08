"""`Environment`: everything that an environment may provide, and the default for what it omits."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from jax import Array

from purejaxppo.agent.distributions import ActionArray
from purejaxppo.core.types import PyTree
from purejaxppo.envs.params import GYMNAX_LIMIT

Draw = Callable[[Sequence[PyTree], PyTree], Iterable[Any]]  # (states, params) -> pictures


class Traits(NamedTuple):
    """What a suite knows about one of its environments, even if a user has wrapped it.

    Attributes:
        limit_field: The field of the environment's params that holds its time limit.
        ends_at_limit: Whether reaching the time limit is the task's real end, although the suite
            flags it as a truncation. `EnvSpec` then makes it a termination.
        auto_reset: Whether the suite's `step` starts the next episode. This is the default for a
            five-value wrapper that doesn't declare `auto_reset`.
        has_costly_reset: Whether a reset is so much arithmetic that it should be computed only
            where an episode has ended: even on an accelerator, unless there is a `pool`.
        pool: The kind of pool that training takes its starts from, in `pools.py`. A pool may
            repeat a start, so only a suite's own task has one, and never a subclass or a wrapper.
        has_binary_obs: Whether observations hold only 0 and 1, and can be stored as bytes.
    """

    limit_field: str = GYMNAX_LIMIT
    ends_at_limit: bool = False
    auto_reset: bool = True
    has_costly_reset: bool = False
    pool: Literal["drawn", "kept"] | None = None
    has_binary_obs: bool = False


class Environment(Protocol):
    """One JAX environment, not batched. This is gymnax 1.x's interface, with optional additions.

    A user's environment needs no base class. It must have the four abstract methods, and may have
    `default_params`, `auto_reset`, `time_limit` and `render`. `NativeAdapter` is the one place
    that reads those from it. The remaining members are for adapters, which subclass this class and
    so inherit every default. The rest of the package can therefore read any member directly.

    Four names inside these members have a meaning too:

    - `"action_mask"`, in a dict of observations, marks the legal actions.
    - `"privileged"`, in a dict of observations, is shown to the critic alone.
    - `max_steps_in_episode`, in the params or as an attribute, is the time limit.
    - `"final_observation"`, in `info`, is the observation from before an automatic reset.

    `old_gymnax.py` turns code written for gymnax 0.x into this interface. It finds the environment
    inside a wrapper under the attribute names in `wrappers.py`.

    Attributes:
        default_params: A pytree of numbers and arrays, which `env_params` can override and sweep.
        auto_reset: If true, `step` starts the next episode itself, and puts the observation from
            before that reset in `info["final_observation"]`. If false, `EnvSpec` calls `reset`.
        time_limit: The most steps in an episode. A limit in the params takes precedence.
        render: `render(state, params)` returns an image or a Matplotlib figure of one state.
        name: What error messages call the environment.
        traits: What its suite knows about it.
        info_reduction: How `log_info` reduces an entry over an episode, unless the user says.
        action_array: How a `Policy` converts actions, if the suite takes them in another form
            than `action_space` describes.
        hides_final_obs: Whether `info["final_observation"]` is right only at a truncation, which
            is all that bootstrapping needs. An extension may need it at a termination too.
        is_game: Whether two players take turns, and the policy plays both. See `side_to_move`.
        hides_information: Whether one player of a game may know what the other doesn't.
        draw: `draw(states, params)` yields a picture of each state of an episode, in place of
            `render`. It may yield the same Matplotlib figure each time, redrawn.
        frames_per_second: The speed at which to show an episode's pictures.
    """

    # A user's environment may have these.
    default_params: PyTree = None
    auto_reset: bool = True
    time_limit: int | None = None
    render: Callable[[PyTree, PyTree], Any] | None = None

    # Only adapters have these.
    name: str
    traits: Traits = Traits()
    info_reduction: str = "last"
    action_array: ActionArray | None = None
    hides_final_obs: bool = False
    is_game: bool = False
    hides_information: bool = False
    draw: Draw | None = None
    frames_per_second: float = 10

    @abstractmethod
    def observation_space(self, params: PyTree) -> PyTree:
        """Return a `Box` or a `Discrete` space, or dicts and tuples of them to any depth."""

    @abstractmethod
    def action_space(self, params: PyTree) -> PyTree:
        """Return a `Box` or a `Discrete` space, or dicts and tuples of them to any depth."""

    @abstractmethod
    def reset(self, key: Array, params: PyTree) -> tuple[PyTree, PyTree]:
        """Start an episode, and return `(obs, state)`."""

    @abstractmethod
    def step(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> PyTree:
        """Take an action, and return `(obs, state, reward, terminated, truncated, info)`.

        `terminated` is the task's real end, after which the value is 0. `truncated` is a time
        limit, which bootstraps from the final observation. If both are true, `terminated` wins.
        """

    def side_to_move(self, state: PyTree) -> Array | None:
        """In a game, return 1.0 if the first player moves next, and -1.0 if the second does."""
        return None

    def episode_params(self, state: PyTree) -> dict[str, PyTree] | None:
        """Return the values that were drawn for this episode, if the rollout is to keep them."""
        return None

    def for_evaluation(self, env_params: Any) -> "Environment":
        """Return the environment in which to evaluate, given the evaluation's `env_params`."""
        return self

    def check_overrides(self, names: Collection[str]) -> None:
        """Raise `ValueError` if a value for one of these fields of the params would be ignored."""
        return None


class Wrapper(Environment):
    """A base for adapters, which passes the four required methods on to `wrapped`."""

    wrapped: Any

    def observation_space(self, params: PyTree) -> PyTree:
        return self.wrapped.observation_space(params)

    def action_space(self, params: PyTree) -> PyTree:
        return self.wrapped.action_space(params)

    def reset(self, key: Array, params: PyTree) -> Any:
        return self.wrapped.reset(key, params)

    def step(self, key: Array, state: PyTree, action: PyTree, params: PyTree) -> PyTree:
        return self.wrapped.step(key, state, action, params)


class Team(Environment):
    """An environment with several agents, whose episodes all end together.

    Observations, actions, rewards and both end flags have the agents on their first axis. The
    spaces describe one agent.

    Attributes:
        size: The number of agents.
        agent_names: Their names, in order.
    """

    auto_reset = False
    size: int
    agent_names: list[str]

    @abstractmethod
    def with_central_critic(self) -> "Team":
        """Return a copy in which each agent's privileged observation is what all agents see."""
