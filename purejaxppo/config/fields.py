"""`Config`, in which each setting is declared once, with its default, its check and its help.

How a flag reaches the loss, for `--ent-coef 0.02`:

1. `cli/parser.py` makes a flag for each field below, and `cli/spelling.py` parses the flag's text
   into an entry of a flat dict: `{"ent_coef": 0.02}`. A config file becomes the same kind of dict.
2. `cli/settings.py` merges the dicts as `preset | file | flags`.
3. `as_config`, in `config/mapping.py`, calls `Config(**settings)`, which runs each field's check.
4. At `init`, `loop/hparams.py` copies every `traced` field into `state.hparams`, and the loss in
   `algorithms/ppo.py` reads `hparams["ent_coef"]`. A kernel gets the same numbers as a vector, from
   `backends/arrays.py`. A `static` field is read as `config.clip_value` while JAX traces.

To add a setting, add one field below and read it where you need it. It is then a keyword, a flag
with an entry in `--help`, a key of config files and of `config.json`, and something to sweep. If it
is `traced`, it is in `hparams` too. Runs that were stored before it existed get its default, so the
default must keep the old behaviour. A test asks for its row in `docs/config.md`.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from purejaxppo.config import checks, text
from purejaxppo.config.algorithms import (
    A3C,
    ADVANTAGES,
    ALGORITHMS,
    AlgorithmSettings,
    check_advantage,
    check_algorithm,
)
from purejaxppo.config.extensions import (
    HOOKS,
    AdaptiveKL,
    adaptive_rate,
    check_extensions,
    check_log_info,
    check_schedules,
    extension_part,
    having_hook,
)
from purejaxppo.config.hints import unknown_keys
from purejaxppo.config.networks import NETWORKS, check_network, memory_of
from purejaxppo.config.parts import setting_fields, static, traced
from purejaxppo.config.players import OPPONENTS, check_opponents, check_teams
from purejaxppo.config.ranges import check_delay, check_randomize

ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "silu", "swish", "leaky_relu")
# For each part, the names of its built-in choices, and the default settings of each.
BUILT_IN: dict[str, dict[str, Any]] = {
    "network": NETWORKS,
    "algorithm": ALGORITHMS,
    "advantage": ADVANTAGES,
    "reward": {},
    "opponents": OPPONENTS,
}
_POSITIVE_OR_INF = checks.number(0, above=True, inf=True)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Config:
    """The settings of a run. A config is frozen, and is checked when it is built.

    Every field is a keyword, and only `env` is required. `docs/config.md` explains each field.

    Raises:
        ValueError: If a keyword is unknown, a value is out of range, or two settings conflict.

    Examples:
        >>> config = Config(env="Pendulum-v1", num_envs=4, total_timesteps=10_000)
        >>> config.batch_size, config.replace(num_steps=50).num_updates
        (512, 50)
    """

    env: Any = static(dataclasses.MISSING, checks.environment, "the same as ENV", text.EXACT_NAME)
    env_params: Any = static(None, checks.copied, "the environment's parameters", text.TABLE)
    env_kwargs: Mapping[str, Any] | None = static(
        None, checks.optional(checks.keywords), "its constructor's arguments", text.TABLE
    )
    randomize: Any = static(None, check_randomize, "domain randomisation", text.TABLE_OR_SWITCH)
    obs_history: int = static(1, checks.whole(1, 1000), "observations that the actor sees at once")
    obs_noise: Any = static(0.0, checks.noise, "std of the actor's noise in training", text.TABLE)
    action_delay: Any = static(0, check_delay, "steps until an action arrives: N or LOW:HIGH")
    start_lifetime: int | None = static(
        None, checks.optional(checks.count), "steps until a kept start is replaced"
    )
    training_time_limit: int | None = static(
        None, checks.optional(checks.count), "steps after which training truncates an episode"
    )
    opponents: Any = static(None, check_opponents, "past_selves, or none", text.NAME_OR_NONE)
    teams: Any = static(None, check_teams, "the agents of each team, by pattern", text.TABLE)
    total_timesteps: int = static(500_000, checks.timesteps, "environment steps for each agent")

    num_envs: int = static(16, checks.count, "environments stepped in parallel")
    num_steps: int = static(128, checks.count, "steps of each environment per update")
    update_epochs: int = static(4, checks.whole(1, 1_000_000), "passes over each batch")
    num_minibatches: int = static(8, checks.count, "gradient steps per epoch")
    extra_critic_steps: int = static(0, checks.whole(0, 1_000_000), "critic-only steps per update")

    learning_rate: float = traced(1e-3, checks.number(0), "the learning rate at the first update")
    gamma: float = traced(0.99, checks.number(0, 1), "the discount")
    gae_lambda: float = traced(0.95, checks.number(0, 1), "GAE's lambda")
    clip_eps: float = traced(0.2, _POSITIVE_OR_INF, "the clip range of the probability ratio")
    ent_coef: float = traced(0.01, checks.number(0), "the weight of the entropy bonus")
    vf_coef: float = traced(0.5, checks.number(0), "the weight of the value loss")
    max_grad_norm: float = traced(0.5, _POSITIVE_OR_INF, "the limit on the gradient's global norm")
    target_kl: float | None = traced(None, checks.optional(_POSITIVE_OR_INF), "KL to stop early at")
    initial_std: float = traced(1.0, checks.positive, "the first standard deviation of Box actions")

    anneal_lr: bool = static(True, checks.switch, "decay the learning rate linearly to 0")
    clip_value: bool = static(False, checks.switch, "clip the value loss too")
    normalize_advantages: bool = static(True, checks.switch, "standardise each batch's advantages")
    normalize_obs: bool = static(False, checks.switch, "standardise observations")
    normalize_reward: bool = static(True, checks.switch, "scale rewards by the return's spread")
    bootstrap_truncation: bool = static(True, checks.switch, "bootstrap at a time limit")
    stagger_resets: bool = static(False, checks.switch, "spread out the episodes' starts")
    squash_actions: bool = static(False, checks.switch, "pass Box actions through tanh")
    state_dependent_std: bool = static(False, checks.switch, "the actor outputs its deviations")
    privileged_critic: bool = static(False, checks.switch, "show the critic more than the actor")
    privileged_actor: bool = static(False, checks.switch, "show the actor that too, as a teacher")
    recompute_advantages: bool = static(False, checks.switch, "estimate them before each epoch")

    network: Any = static("mlp", check_network, ", ".join(NETWORKS))
    hidden_sizes: tuple[int, ...] = static((64, 64), checks.counts, "layer widths", text.SIZES)
    critic_hidden_sizes: tuple[int, ...] | None = static(
        None, checks.optional(checks.counts), "the critic's widths, if they differ", text.SIZES
    )
    activation: str = static("tanh", checks.choice(*ACTIVATIONS), ", ".join(ACTIVATIONS))
    shared_trunk: bool = static(False, checks.switch, "actor and critic share the hidden layers")
    layer_norm: bool = static(False, checks.switch, "LayerNorm before each activation")
    precision: str = static("float32", checks.choice("float32", "bfloat16"), "float32, bfloat16")
    distribution: Any = static("gaussian", checks.distribution, "for Box actions: gaussian, beta")

    algorithm: Any = static("ppo", check_algorithm, ", ".join(ALGORITHMS))
    advantage: Any = static("gae", check_advantage, ", ".join(ADVANTAGES))
    reward: Any = static(None, checks.optional(checks.reward_stage))  # an object, so it has no flag
    optimizer: str | Callable[[Any], Any] = static("adam", checks.optimizer, "adam, muon")
    weight_decay: float = static(0.0, checks.number(0), "decoupled weight decay, as in AdamW")
    kernel: str = static("auto", checks.choice("auto", "xla", "fused"), "auto, xla, fused")

    schedules: Mapping[str, Any] | None = static(None, check_schedules, "by setting", text.TABLE)
    extensions: Sequence[Any] = static((), check_extensions, "each as MODULE:FACTORY", text.NAMES)
    eval_every: int | None = static(None, checks.optional(checks.count), "updates per evaluation")
    eval_episodes: int = static(128, checks.episodes, "episodes in each evaluation")
    log_info: Sequence[str] = static((), check_log_info, "entries of info to log", text.NAMES)

    if not TYPE_CHECKING:

        def __new__(cls, *args: Any, **settings: Any) -> Self:
            # For an unknown keyword, the generated __init__ raises a TypeError with no suggestion.
            if unknown := [name for name in settings if name not in FIELDS]:
                raise unknown_keys("config field", unknown, FIELDS)
            return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in FIELDS:
            object.__setattr__(self, name, check_field(name, getattr(self, name)))
        if self.env_kwargs and not isinstance(self.env, str):
            raise ValueError(
                f"env_kwargs={self.env_kwargs!r} needs env to be a name. An environment object is "
                "already built: pass the arguments to its constructor instead."
            )
        _check_sizes(self)
        _check_suits_algorithm(self)
        _check_scheduled_names(self)
        if (choosing := having_hook(self.extensions, "at_reset")) and not self.randomize:
            raise ValueError(
                f"{type(choosing[0]).__name__}.at_reset chooses the parameters that randomize "
                "draws, and there are none. Give each a range: randomize={'level': Range(0, 99)}."
            )
        if self.squash_actions and self.distribution != "gaussian":
            raise ValueError("squash_actions=True is for distribution='gaussian'. Set it to False.")

    def __repr__(self) -> str:
        """Show only the fields that differ from their defaults."""
        texts = {name: repr(getattr(self, name)) for name in FIELDS}
        shown = (f"{x}={text}" for x, text in texts.items() if text != repr(FIELDS[x].default))
        return f"Config({', '.join(shown)})"

    def replace(self, **changes: Any) -> Self:
        """Return a checked copy in which the fields named in `changes` have those values."""
        return dataclasses.replace(self, **changes)

    @property
    def batch_size(self) -> int:
        """Number of environment steps per update."""
        return self.num_envs * self.num_steps

    @property
    def num_updates(self) -> int:
        """Number of whole updates that fit into `total_timesteps`."""
        return self.total_timesteps // self.batch_size

    @cached_property
    def traits(self) -> AlgorithmSettings:
        """The algorithm's settings and traits. A custom objective has the default traits."""
        settings = part_settings("algorithm", self.algorithm)
        return settings if isinstance(settings, AlgorithmSettings) else AlgorithmSettings()

    @cached_property
    def ignored_fields(self) -> frozenset[str]:
        """Names of the fields that have no effect, given the algorithm and the other fields."""
        ignored = set(self.traits.ignores)
        if "learning_rate" in (self.schedules or {}):
            ignored.add("anneal_lr")
        if self.distribution != "gaussian":
            ignored |= {"initial_std", "state_dependent_std"}
        if self.extra_critic_steps:  # these steps are on minibatches, in any algorithm
            ignored.discard("num_minibatches")
        if self.clip_value and "clip_value" not in ignored:  # the value's clip range is clip_eps
            ignored.discard("clip_eps")
        return frozenset(ignored)

    @cached_property
    def effective(self) -> Self:
        """A copy of the config in which ignored switches, weight decay and limits are off."""
        off: dict[str, Any] = {
            name: False for name in self.ignored_fields if getattr(self, name) is True
        }
        for name in self.ignored_fields & {"weight_decay", "training_time_limit"}:
            if getattr(self, name):
                off[name] = FIELDS[name].default
        return self.replace(**off) if off else self

    @property
    def effective_minibatches(self) -> int:
        """Number of minibatches per epoch, which is 1 if the algorithm takes the batch whole."""
        return 1 if "num_minibatches" in self.ignored_fields else self.num_minibatches

    @property
    def gradient_steps(self) -> int:
        """Number of gradient steps per update."""
        if "update_epochs" in self.ignored_fields:
            return 1
        return self.update_epochs * self.effective_minibatches


FIELDS = {field.name: field for field in dataclasses.fields(Config)}
# The fields that decide what a policy's parameters mean, so that a trained agent can't change them.
POLICY_FIELDS = (
    "network", "hidden_sizes", "critic_hidden_sizes", "activation", "shared_trunk", "layer_norm",
    "distribution", "squash_actions", "normalize_obs", "normalize_reward", "privileged_critic",
    "privileged_actor", "obs_history", "teams", "state_dependent_std",
)  # fmt: skip


def check_field(name: str, value: Any) -> Any:
    """Return `value` normalised as the field `name` stores it, or raise `ValueError`."""
    return FIELDS[name].metadata["check"](name, value)


def part_settings(part: str, value: Any) -> Any:
    """Return the settings object for a part's value: `TRPO()` for `"trpo"`, None for `"mlp"`.

    A value that is already an object is returned as it is.
    """
    return BUILT_IN[part][value] if isinstance(value, str) else value


def built_in_name(part: str, value: Any) -> str | None:
    """Return the name for a part's value: `"trpo"` for any `TRPO(...)`, None for a custom one."""
    if isinstance(value, str):
        return value
    names = {type(default): name for name, default in BUILT_IN[part].items() if default}
    return names.get(type(value))


def traced_values(config: Config) -> dict[str, Any]:
    """Return the value of each traced number, by its name in `hparams`."""
    return {name: value for name, _, value in _traced_numbers(config)}


def traced_checks(config: Config) -> dict[str, checks.Check]:
    """Return the check of each traced number, by its name in `hparams`."""
    return {name: check for name, check, _ in _traced_numbers(config)}


def _traced_numbers(config: Config) -> list[tuple[str, checks.Check, Any]]:
    """List the name, check and value of each traced number of the config and of its parts."""
    parts = {
        "algorithm": part_settings("algorithm", config.algorithm),
        "reward": config.reward,
        AdaptiveKL.part: adaptive_rate(config.schedules),
        **{extension_part(extension): extension for extension in config.extensions},
    }
    owners = [(config, FIELDS)]
    owners += [(settings, setting_fields(part, settings)) for part, settings in parts.items()]
    return [
        (name, field.metadata["check"], getattr(owner, name.rpartition(".")[2]))
        for owner, fields in owners
        for name, field in fields.items()
        if field.metadata["traced"]
    ]


def check_has_effect(name: str, configs: Iterable[Config]) -> None:
    """Refuse a search over the setting `name` if all of `configs` ignore it."""
    for config in configs:
        is_unused_lambda = name == "gae_lambda" and config.advantage != "gae"
        if name not in config.ignored_fields and not is_unused_lambda:
            return
    if name == "initial_std":
        raise ValueError("Varying initial_std has no effect, as the distribution isn't Gaussian.")
    raise ValueError(
        f"Varying {name} has no effect with algorithm={config.algorithm!r} and "
        f"advantage={config.advantage!r}."
    )


def check_sequences(config: Config) -> None:
    """Require a whole number of environments per minibatch, as a recurrent network needs."""
    if config.num_envs % config.effective_minibatches:
        raise ValueError(
            f"num_minibatches={config.num_minibatches} does not divide num_envs={config.num_envs}, "
            "and a recurrent network learns from whole sequences, one from each environment. The "
            f"nearest that does is {_nearest_divisor(config.num_envs, config.num_minibatches)}."
        )


def _check_sizes(config: Config) -> None:
    batch = f"num_envs * num_steps = {config.num_envs} * {config.num_steps} = {config.batch_size}"
    if config.batch_size > checks.INT32_MAX:
        raise ValueError(f"{batch} is too large: the most is {checks.INT32_MAX}.")
    if memory_of(part_settings("network", config.network)):
        check_sequences(config)
    if config.batch_size % config.effective_minibatches:
        raise ValueError(
            f"num_minibatches={config.num_minibatches} does not divide {batch}. The nearest "
            f"that does is {_nearest_divisor(config.batch_size, config.num_minibatches)}."
        )
    if not 1 <= config.num_updates <= checks.INT32_MAX:
        raise ValueError(
            f"total_timesteps={config.total_timesteps} is out of range: one update takes "
            f"{batch} steps, so it must be from {config.batch_size} to "
            f"{config.batch_size * checks.INT32_MAX}. For a shorter run, lower num_envs or "
            "num_steps, or let preset(env, total_timesteps=...) fit them."
        )


def _check_suits_algorithm(config: Config) -> None:
    traits, algorithm = config.traits, f"algorithm={config.algorithm!r}"
    if config.extra_critic_steps and not traits.has_critic:
        raise ValueError(
            f"extra_critic_steps={config.extra_critic_steps} needs a critic, and {algorithm} has "
            "none. Set it to 0."
        )
    if config.advantage != "gae" and "advantage" in config.ignored_fields:
        raise ValueError(
            f"advantage={config.advantage!r} needs a critic, and {algorithm} has none: it learns "
            "from the returns of whole episodes. See algorithm.returns."
        )
    is_like_ppo = built_in_name("algorithm", config.algorithm) in ("ppo", None)
    if config.recompute_advantages and not is_like_ppo:
        raise ValueError(f"recompute_advantages is for PPO, and not {algorithm}. Set it to False.")
    hooks = [x for x in HOOKS if x != "init" and callable(getattr(config.algorithm, x, None))]
    if hooks and not any(extension is config.algorithm for extension in config.extensions):
        raise ValueError(
            f"{type(config.algorithm).__name__}.{hooks[0]} would never be called, as only "
            "extensions have that method. Put the object in extensions too."
        )
    workers = traits.workers if isinstance(traits, A3C) else 1
    if config.num_envs % workers:
        raise ValueError(
            f"algorithm.workers={workers} does not divide num_envs={config.num_envs}. The "
            f"nearest that does is {_nearest_divisor(config.num_envs, workers)}."
        )
    if config.batch_size == workers and config.normalize_advantages:
        raise ValueError(
            "normalize_advantages=True makes every advantage 0 when a batch is one step. Set "
            "it to False, or raise num_steps to 2 or more."
        )


def _check_scheduled_names(config: Config) -> None:
    if not config.schedules:
        return
    if "initial_std" in config.schedules:
        raise ValueError("initial_std can't have a schedule, as only init reads it.")
    changeable = [name for name in traced_values(config) if name != "initial_std"]
    if unknown := [name for name in config.schedules if name not in changeable]:
        error = unknown_keys("number to schedule", unknown, changeable)
        raise ValueError(f"{error} No other setting can change during a run.")
    if ignored := config.ignored_fields.intersection(config.schedules):
        raise ValueError(
            f"A schedule for {min(ignored)} has no effect with algorithm={config.algorithm!r}."
        )
    if adaptive_rate(config.schedules) and "target_kl" in config.ignored_fields:
        raise ValueError(
            "An adaptive learning rate follows the KL of an update's gradient steps, which "
            f"algorithm={config.algorithm!r} doesn't measure."
        )


def _nearest_divisor(total: int, wanted: int) -> int:
    small = [d for d in range(1, math.isqrt(total) + 1) if total % d == 0]
    divisors = small + [total // d for d in reversed(small)]
    return min(divisors, key=lambda d: abs(d - wanted))
