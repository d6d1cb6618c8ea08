"""Population-based training (Jaderberg et al., 2017), as one pure function."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from purejaxppo.config import Config, Range, check_has_effect, checks, traced_checks
from purejaxppo.config.players import NO_RANKING
from purejaxppo.config.ranges import value_at
from purejaxppo.core.divergence import SKIPPING_STREAK, have_run_away
from purejaxppo.core.types import Hparams, Metrics, PyTree, TrainState, describe_result
from purejaxppo.train import make_trainer
from purejaxppo.util.errors import unknown_name
from purejaxppo.util.keys import as_key


class PBTResult(NamedTuple):
    """The final population of `make_pbt`, with the fittest member first.

    Row `i` of `metrics`, `schedules` and `lineage` follows member `i` back through its ancestors.

    Attributes:
        state: A `TrainState` whose arrays have a leading `[population]` axis.
        fitness: `[population]`, the mean return of the episodes that ended in the last round.
        metrics: `[population, updates]` for each metric.
        schedules: `[population, updates]` for each hyperparameter in the space: its value at each
            update, before `anneal_lr` or another schedule scales it.
        lineage: `[population, updates]`, the index of the ancestor in the population at each
            update. It changes where a member was copied.

    Examples:
        >>> out = jax.jit(make_pbt(config, {"gamma": Range(0.9, 1.0)}, population=2))(key)
        >>> winner = jax.tree.map(lambda x: x[0], out.state)
    """

    state: TrainState
    fitness: Array
    metrics: Metrics
    schedules: Hparams
    lineage: Array

    def __repr__(self) -> str:
        return describe_result("PBTResult", self.state, self.metrics)


class _Population(NamedTuple):
    state: TrainState
    positions: dict[str, Array]  # where each hyperparameter is in its range, from 0 to 1
    episodes: Array  # the number that have ended in this round
    total_return: Array  # of those episodes
    skipping: Array  # how many updates in a row have skipped a non-finite gradient step


def make_pbt(
    config: Config | Mapping[str, Any],
    space: Mapping[str, Range],
    *,
    population: int = 16,
    interval: int | None = None,
    replace_fraction: float = 0.25,
    mutation_scale: float = 0.15,
) -> Callable[[Array], PBTResult]:
    """Build population-based training as one pure function, to `jax.jit` and `jax.vmap`.

    The members train side by side. After each round, the worst become copies of the best, with
    perturbed hyperparameters.

    Args:
        config: A `Config`, or a mapping with its keys or PureJaxRL's.
        space: A `Range` for each traced hyperparameter to search. Members start at random draws.
        population: The number of members.
        interval: The number of updates in a round. By default it is a tenth of the run.
        replace_fraction: The fraction of the population that is replaced after each round.
        mutation_scale: The standard deviation of the perturbation of each hyperparameter, as a
            fraction of its range.

    Returns:
        A function from one random key to a `PBTResult`.

    Examples:
        >>> pbt = make_pbt(config, {"learning_rate": Range(1e-4, 1e-2, log=True)}, population=4)
        >>> jax.jit(pbt)(key).schedules["learning_rate"].shape
        (4, 2)
    """
    trainer = make_trainer(config)
    if trainer.config.teams:
        raise ValueError(NO_RANKING)
    if trainer.env.is_game or trainer.setup.players.past_selves:
        raise ValueError(
            "Returns in self-play can't rank a population. Use a sweep, which scores "
            "each agent against a random player."
        )
    space, num_updates = _checked(space, trainer.config), trainer.config.num_updates
    if (population := checks.agents("population", population)) < 2:
        raise ValueError("population=1 leaves nothing to select from: it must be 2 or more.")
    interval = checks.optional(checks.count)("interval", interval)
    if interval and 2 * interval > num_updates:
        raise ValueError(
            f"interval={interval} counts updates. Selection needs two rounds of that many, and the "
            f"run has only {num_updates}."
        )
    interval = interval or max(num_updates // 10, 1)
    fraction = checks.number(0, 0.5)("replace_fraction", replace_fraction)
    losers = min(max(round(fraction * population), 1), population // 2) if fraction else 0
    select = partial(_select, space, losers, checks.number(0, 1)("mutation_scale", mutation_scale))

    def update(members: _Population, inputs: tuple[Array, Array]) -> tuple[_Population, PyTree]:
        done, key = inputs
        # A short last round would rank on noise, so the remainder joins the round before.
        round_starts = (done > 0) & (done % interval == 0) & (done + interval <= num_updates)
        unchanged = members, jnp.arange(population)
        members, parents = jax.lax.platform_dependent(
            cpu=lambda: jax.lax.cond(round_starts, lambda: select(members, key), lambda: unchanged),
            # On an accelerator, `cond` would make the host wait for the condition.
            default=lambda: optax.tree.where(round_starts, select(members, key), unchanged),
        )
        state, metrics = jax.vmap(partial(trainer.run, num_updates=1))(members.state)
        metrics = {name: values[:, 0] for name, values in metrics.items()}
        ended = jnp.where(jnp.isfinite(metrics["episode_return"]), metrics["episodes"], 0)
        earned = jnp.where(ended > 0, ended * metrics["episode_return"], 0)
        members = members._replace(
            state=state,
            episodes=members.episodes + ended,
            total_return=members.total_return + earned,
            skipping=jnp.where(metrics["skipped_steps"] > 0, members.skipping + 1, 0),
        )
        return members, (parents, (metrics, {name: state.hparams[name] for name in space}))

    def pbt(key: Array) -> PBTResult:
        init_key, draw_key, select_key = jax.random.split(as_key(key), 3)
        draws = jax.random.uniform(draw_key, (len(space), population), jnp.float32)
        positions, zeros = dict(zip(space, draws, strict=True)), jnp.zeros(population, jnp.float32)
        keys = jax.random.split(init_key, population)
        state = jax.vmap(trainer.init)(keys, _hparams(space, positions))
        schedule = jnp.arange(num_updates), jax.random.split(select_key, num_updates)
        members, (parents, history) = jax.lax.scan(
            update, _Population(state, positions, zeros, zeros, zeros), schedule
        )
        order = _ranking(members)
        lineage = jax.lax.scan(lambda at, row: (row[at], at), order, parents, reverse=True)[1]
        metrics, schedules = jax.tree.map(lambda x: jnp.take_along_axis(x, lineage, 1).T, history)
        state = jax.tree.map(lambda x: x[order], members.state)
        return PBTResult(state, _fitness(members)[order], metrics, schedules, lineage.T)

    return pbt


def _select(
    space: Mapping[str, Range], losers: int, mutation: float, members: _Population, key: Array
) -> tuple[_Population, Array]:
    """Replace the `losers` worst members. Return the new population and each member's parent."""
    parent_key, step_key = jax.random.split(key)
    order = _ranking(members)
    places = jnp.arange(len(order))
    chosen = order[jax.random.randint(parent_key, (losers,), 0, losers)]
    parents = places.at[order[len(order) - losers :]].set(chosen)
    parents = jnp.where(jnp.isnan(_fitness(members))[parents], places, parents)
    state, positions = jax.tree.map(lambda x: x[parents], (members.state, members.positions))

    steps = mutation * jax.random.normal(step_key, (len(space), len(order)), jnp.float32)
    steps = jnp.where(parents != places, steps, 0)
    positions = {x: jnp.clip(positions[x] + steps[i], 0, 1) for i, x in enumerate(space)}
    # A copy keeps its own random key, so that it doesn't repeat its parent's rollouts.
    state = state.replace(
        hparams=state.hparams | _hparams(space, positions), key_data=members.state.key_data
    )
    zeros = jnp.zeros_like(members.episodes)
    return _Population(state, positions, zeros, zeros, members.skipping[parents]), parents


def _fitness(members: _Population) -> Array:
    """Return each member's mean return in this round, or its last known one. NaN if it diverged."""
    mean = members.total_return / jnp.maximum(members.episodes, 1)
    mean = jnp.where(members.episodes > 0, mean, members.state.episodes.mean_return)
    diverged = have_run_away(members.state.params) | (members.skipping >= SKIPPING_STREAK)
    return jnp.where(diverged, jnp.nan, mean)


def _ranking(members: _Population) -> Array:
    """Return the members' indices, the fittest first and NaN last."""
    return jnp.argsort(-_fitness(members))


def _hparams(space: Mapping[str, Range], positions: Mapping[str, Array]) -> Hparams:
    return {
        name: jnp.clip(value_at(span, positions[name]), span.low, span.high)
        for name, span in space.items()
    }


def _checked(space: Mapping[str, Range], config: Config) -> dict[str, Range]:
    example = "Range(1e-4, 1e-2, log=True)"
    if not isinstance(space, Mapping) or not space:
        raise ValueError(f"space must be a dict such as {{'learning_rate': {example}}}.")
    changeable = traced_checks(config)
    del changeable["initial_std"]  # only `init` reads it
    for name, span in space.items():
        if name not in changeable:
            error = unknown_name("hyperparameter", name, changeable)
            raise ValueError(f"{error} No other setting can change during a run.")
        if not isinstance(span, Range):
            raise ValueError(f"space[{name!r}]={span!r} must be a Range, such as {example}.")
        check_has_effect(name, [config])
        changeable[name](name, span.low)
        changeable[name](name, span.high)
    return dict(sorted(space.items()))
