import jax
import numpy as np
import pytest

from benchmarks import players
from purejaxppo import make_trainer
from tests.helpers import random_policy, tiny_config


@pytest.mark.parametrize("bluff", [0, 1 / 6, 1 / 3])
def test_kuhns_equilibria_are_worth_an_eighteenth_and_cannot_be_exploited(bluff):
    chances = np.array([[bluff, 0, 3 * bluff], [1 / 3, 0, 1], [0, 1 / 3, 1], [0, bluff + 1 / 3, 1]])
    assert players.poker_value(chances, chances) == pytest.approx(-1 / 18)
    assert players.exploitability(chances) == pytest.approx(0, abs=1e-12)
    assert players.exploitability(np.full((4, 3), 0.5)) == pytest.approx(11 / 24)


@pytest.mark.slow
def test_the_exact_value_is_what_a_match_in_pgx_pays():
    config = tiny_config("pgx/kuhn_poker")
    policy = random_policy(config)
    rng = np.random.default_rng(0)

    def drawn(x):
        return rng.normal(0, 0.6, x.shape).astype(x.dtype)

    both = [policy.replace(params=jax.tree.map(drawn, policy.params)) for _ in range(2)]
    own, other = (np.array(players.betting_chances(x, players.poker_observations())) for x in both)
    stats = make_trainer(config).evaluate(both[0], jax.random.key(0), 80_000, opponent=both[1])
    exact = [players.poker_value(own, other), -players.poker_value(other, own)]
    assert np.ptp(own) > 0.3
    np.testing.assert_allclose(stats.returns.reshape(-1, 2).mean(0), exact, atol=0.025)
