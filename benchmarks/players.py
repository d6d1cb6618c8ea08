"""Agents that play each other. `python -m benchmarks.learning` runs these."""

from functools import cache, partial
from itertools import permutations, product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Experiment, Options, joined, with_interval
from benchmarks.pages import Row
from benchmarks.workloads import shortened
from purejaxppo import Config, PastSelves, Policy, make_train, make_trainer
from purejaxppo.agent.policy import outputs_for

_SEED = 2042
_BET, _PASS = 0, 1
# The moves before each decision of Kuhn poker. The players take turns, and a bet also calls.
_DECISIONS = [(), (_PASS,), (_BET,), (_PASS, _BET)]
_DEALS = list(permutations(range(3), 2))

_POKER = Config(
    env="pgx/kuhn_poker",
    total_timesteps=400_000,
    num_envs=64,
    num_steps=16,
    gamma=1.0,
    hidden_sizes=(32,),
)
OPPONENTS = {
    "Self-play": None,
    "`PastSelves()`": PastSelves(),
    "`PastSelves(size=32)`": PastSelves(size=32),
}
_ENT_COEFS = (Config.ent_coef, 0.2)

_TAG = Config(
    env="jaxmarl/MPE_simple_tag_v3",
    teams={"predators": "adversary_*", "prey": "agent_*"},
    total_timesteps=1_000_000,
    num_envs=64,
    num_steps=32,
    learning_rate=0.002,
    gamma=0.95,
    activation="relu",
)
TAG = {team: team for team in ("predators", "prey")}


@cache
def poker_observations() -> Any:
    """Return what pgx shows the player to move, `[decisions, cards]`."""
    import pgx

    game, found = pgx.make("kuhn_poker"), {}
    step = jax.jit(jax.vmap(game.step, (0, None)))
    dealt = jax.vmap(game.init)(jax.random.split(jax.random.PRNGKey(0), 64))
    for index, moves in enumerate(_DECISIONS):
        games = dealt
        for move in moves:
            games = step(games, jnp.int32(move))
        found |= {(index, int(obs[:3].argmax())): obs for obs in np.asarray(games.observation)}
    obs = np.array([[found[index, card] for card in range(3)] for index in range(len(_DECISIONS))])
    return {"obs": obs, "action_mask": np.ones((*obs.shape[:2], 2), bool)}


def betting_chances(policy: Policy, obs: Any) -> jax.Array:
    """Return the chance of a bet at each of the `poker_observations`."""
    logits = outputs_for(policy, obs, ()).actor.location
    return jax.nn.softmax(logits)[..., _BET]


def poker_value(first: np.ndarray, second: np.ndarray) -> float:
    """Return the first player's exact mean winnings, from both players' `betting_chances`."""
    total = 0.0
    for own, other in _DEALS:
        showdown = 1 if own > other else -1
        opens, raises, calls, calls_back = (
            first[0, own],
            second[1, other],
            second[2, other],
            first[3, own],
        )
        after_a_bet = calls * 2 * showdown + (1 - calls)
        after_a_raise = calls_back * 2 * showdown - (1 - calls_back)
        total += opens * after_a_bet + (1 - opens) * (
            raises * after_a_raise + (1 - raises) * showdown
        )
    return total / len(_DEALS)


def exploitability(chances: np.ndarray) -> float:
    """Return what a best response wins in a game, as a mean of the two seats. At best it is 0."""
    # A seat has two decisions, and so 64 pure strategies, of which one is a best response.
    pure = [np.reshape(x, (2, 3))[[0, 0, 1, 1]] for x in product((0.0, 1.0), repeat=6)]
    as_first = max(poker_value(response, chances) for response in pure)
    as_second = max(-poker_value(chances, response) for response in pure)
    return (as_first + as_second) / 2


def poker(opponents: PastSelves | None, options: Options) -> Row:
    """Give the exact exploitability of 16 seeds' last policies, at two weights of the entropy."""
    config = shortened(_POKER.replace(opponents=opponents), options.length)
    train, keys = (
        jax.jit(jax.vmap(make_train(config), (0, None))),
        jax.random.split(jax.random.key(_SEED), 16),
    )
    row = {}
    for ent_coef in _ENT_COEFS:
        policies = jax.vmap(make_trainer(config).policy)(train(keys, {"ent_coef": ent_coef}).state)
        chances = np.array(jax.vmap(betting_chances, (0, None))(policies, poker_observations()))
        found = list(map(exploitability, chances))
        row[f"`ent_coef={ent_coef}`"] = f"{with_interval(found, 3)}, at worst {max(found):.3f}"
    return row


@cache
def _tag_policies(length: float) -> list[Policy]:
    """Return 4 seeds' policies after a tenth of the run, and at its end."""
    config = shortened(_TAG, length)
    trainer, policies = make_trainer(config), []
    run = jax.jit(jax.vmap(partial(trainer.run, num_updates=max(config.num_updates // 10, 1))))
    state = jax.jit(jax.vmap(trainer.init))(jax.random.split(jax.random.key(_SEED), 4))
    for _ in range(10):
        state = run(state).state
        policies.append(jax.vmap(trainer.policy)(state))
    return [policies[0], policies[-1]]


def tag(team: str, options: Options) -> Row:
    """Let a team's early and last selves face the same rivals, early and last."""
    trainer = make_trainer(_TAG)

    @jax.jit
    @jax.vmap
    def returns(policy: Policy, rivals: Policy) -> jax.Array:
        key = jax.random.key(1)
        return trainer.evaluate(policy, key, 1024, opponent=rivals, team=team).returns.mean()

    early, last = _tag_policies(options.length)
    row = {}
    for name, rivals in {"early": early, "last": last}.items():
        before, after = np.array(returns(early, rivals)), np.array(returns(last, rivals))
        row[f"Against the {name} rivals"] = joined([before.mean(), after.mean()], ".1f", " to ")
        row[f"The least gain against the {name}"] = f"{(after - before).min():.1f}"
    return row


EXPERIMENTS = {
    "poker": Experiment("Opponents", OPPONENTS, poker),
    "tag": Experiment("Team", TAG, tag),
}
