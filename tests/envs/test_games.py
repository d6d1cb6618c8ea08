"""pgx and xminigrid."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pgx
import pytest
import xminigrid

from purejaxppo import Config, NStep, Range, make_pbt, make_train, make_trainer, runs
from purejaxppo.algorithms import base
from purejaxppo.cli import main
from purejaxppo.core.types import Rollout
from purejaxppo.envs import env_of
from purejaxppo.envs.suites import adapted, by_name
from purejaxppo.loop.estimators import own_turn_gae
from purejaxppo.loop.rollout import empty_log, track_episodes
from tests.helpers import assert_close, keys, tiny_config
from tests.lowered import host_waits

KEY, GAME = jax.random.key(0), "pgx/tic_tac_toe"


def played(env, moves, count=4):
    """The outcomes of these moves, in each of a few environments."""

    def step(envs, move):
        return env.step(keys(count), envs, jnp.full(count, move), env.default_params)

    return jax.lax.scan(step, env.reset(keys(count), env.default_params), jnp.array(moves))[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("advantage", "expected"),
    [
        # The residuals r - V' / 2 - V are 0, 0, 0, -1/4, -3/4, 1/2 and -3/4. From the end,
        # A = residual - A' / 4 gives -7/8 for X's last move, and -1/32 for the one before.
        ("gae", [1 / 2048, -1 / 512, 1 / 128, -1 / 32, -7 / 8 + 0.5, 1, -0.5]),
        ("monte_carlo", [-1 / 32, 1 / 16, -1 / 8, 1 / 4, -1 / 2, 1, -0.5]),
        (NStep(steps=2), [0, 0, 1 / 8, 1 / 8, -1 / 2, 1, -0.5]),
    ],
)
def test_advantages_change_sign_with_the_player(advantage, expected, monkeypatch):
    """X takes 0, 1 and 8, and O wins with 3, 4 and 5. Then X opens the next game."""
    trainer = make_trainer(tiny_config(GAME, advantage=advantage, normalize_advantages=False))
    outcome = played(trainer.env, [0, 3, 1, 4, 8, 5, 0])
    assert outcome.reward.T.tolist() == [[0, 0, 0, 0, 0, 1, 0]] * 4
    assert outcome.terminated.T.tolist() == [[False] * 5 + [True, False]] * 4
    rollout = Rollout(*[None] * 4, first_carry=(), **outcome._asdict())
    metrics = track_episodes(empty_log(4), rollout, rollout.reward, 1.0)[2]
    assert metrics["episode_return"] == -1  # the first player's

    values = jnp.array([0.0, 0.0, 0.0, 0.0, 0.5, 0.5, 0.25, 1.0])[:, None].repeat(4, 1)
    monkeypatch.setattr(base, "rollout_values", lambda *_: (values[:-1], values[1:]))
    state = SimpleNamespace(hparams={"gamma": 0.5, "gae_lambda": 0.5})
    targets = trainer.algorithm.estimate_advantages(state, None, rollout)
    assert_close(targets.target[:, 0], np.array(expected))


def kuhn_value(trainer, state, card):
    """What the first player expects with this card, by playing pgx's own games to their end."""
    game, policy = pgx.make("kuhn_poker"), trainer.policy(state)

    def play(key):
        now = game.init(key)
        first, total, obs = now.current_player, 0.0, now.observation
        for move_key in jax.random.split(jax.random.fold_in(key, 1), 3):
            seen = {"obs": now.observation, "action_mask": now.legal_action_mask}
            now = game.step(now, policy.act(seen, move_key))
            total += now.rewards[first]
        return obs, total

    obs, totals = jax.jit(jax.vmap(play))(jax.random.split(jax.random.PRNGKey(1), 30_000))
    chosen = obs[:, card]
    return obs[chosen][0], totals[chosen].mean()


@pytest.mark.parametrize(("gae_lambda", "num_steps"), [(0.0, 1), (0.5, 4)])
@pytest.mark.slow
def test_pokers_values_are_unbiased_at_any_lambda_and_across_rollouts(gae_lambda, num_steps):
    """The policy stays uniform, so that the true values can be found by playing."""

    class Still:
        def after_advantages(self, update):
            return {"advantage": 0 * update.advantage}

    config = Config(
        env="pgx/kuhn_poker",
        num_envs=2048 // num_steps,
        num_steps=num_steps,
        total_timesteps=2048 * 60,
        hidden_sizes=(16,),
        learning_rate=0.01,
        gamma=1,
        gae_lambda=gae_lambda,
        extensions=[Still()],
        kernel="xla",
    )
    trainer, state = make_trainer(config), jax.jit(make_train(config))(KEY).state
    for card in (0, 2):
        obs, expected = kuhn_value(trainer, state, card)
        mask = jnp.ones(trainer.env.default_actions.size, bool)
        assert abs(expected) > 0.8
        assert_close(
            trainer.policy(state).value({"obs": obs, "action_mask": mask}), expected, atol=0.07
        )


def test_own_turn_advantages_skip_the_opponents_values():
    """A moves, B moves twice and is paid 1 each time, A moves, and then the rollout ends."""
    side, zeros = jnp.array([[1.0], [-1], [-1], [1]]), jnp.zeros((4, 1), bool)
    rollout = Rollout(
        *[None] * 4,
        reward=jnp.array([[0.0], [1], [1], [2]]),
        terminated=zeros,
        truncated=zeros,
        next_obs=(),
        first_carry=(),
        side=side,
        next_side=jnp.array([[-1.0], [-1], [1], [-1]]),
        waiting_player=(jnp.array([[-4.0]]), jnp.array([[6.0]])),  # A's: -4 / 2 + 6 = 4
    )
    values = jnp.array([[1.0], [2], [3], [0], [8]])
    found = own_turn_gae(rollout, values[:-1], values[1:], 2.0, 0.5, 0.5)
    last = 2 + 0.5 * 4 - 0
    third = 1 + 0.5 * (-2 + 0.5 * 8) - 3
    second = 1 + 0.5 * (3 + 0.5 * third) - 2
    first = 0 + 0.5 * (-1 + 0.5 * (-1 + 0.5 * (0 + 0.5 * last))) - 1
    assert_close(found[:, 0], np.array([first, second, third, last]))


@pytest.mark.slow
def test_evaluation_plays_either_side_against_random_moves():
    """Two random players win 58.5% and 28.8% of games, and draw the rest."""
    trainer = make_trainer(tiny_config(pgx.make("tic_tac_toe")))
    returns = jax.jit(lambda key: trainer.evaluate(trainer.init(key), key, 4000, False))(
        KEY
    ).returns
    assert_close(
        np.bincount(returns.astype(int) + 1) / 4000, np.array([0.4365, 0.127, 0.4365]), atol=0.025
    )


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_self_play_learns_to_beat_a_random_player_and_is_diagnosed_as_a_game(tmp_path):
    main(["train", GAME, "--total-timesteps", "2e5", "--no-preset", "--out", str(tmp_path)])
    assert runs.evaluate(tmp_path, num_episodes=512).returns.mean() > 0.5
    assert not [x for x in runs.diagnose(tmp_path) if x.metric == "episode_return"]
    assert runs.render(tmp_path).exists()
    assert runs.export(tmp_path).exists()


def test_what_self_play_cannot_do_is_refused():
    for changes, problem in [
        ({"network": "gru"}, "share its memory"),
        ({"algorithm": "reinforce"}, "two sides"),
        ({"env": "pgx/kuhn_poker", "advantage": "n_step"}, "can't see the player's cards"),
        ({"env": "pgx/sparrow_mahjong"}, "has 3 players"),
    ]:
        with pytest.raises(ValueError, match=problem):
            make_trainer(tiny_config(GAME).replace(**changes))
    with pytest.raises(ValueError, match="can't rank"):
        make_pbt(tiny_config(GAME), {"gamma": Range(0.9, 1)})


def test_only_poker_and_a_users_own_game_may_hide_information():
    class Own(type(pgx.make("tic_tac_toe"))):
        pass

    games = [*map(pgx.make, ["kuhn_poker", "leduc_holdem", "tic_tac_toe", "hex"]), Own()]
    assert [adapted(x).hides_information for x in games] == [True, True, False, False, True]


def test_env_kwargs_add_to_what_a_name_means():
    go = by_name("pgx/go_9x9", {"komi": 6.5})
    assert (go.id, go._game.komi) == ("go_9x9", 6.5)


def test_xland_without_a_ruleset_is_refused():
    for env in ("xminigrid/XLand-MiniGrid-R1-9x9", xminigrid.make("XLand-MiniGrid-R4-9x9")):
        with pytest.raises(ValueError, match=r"env_params=\{'ruleset'"):
            make_trainer(tiny_config(env))


@pytest.mark.slow
def test_an_xminigrid_object_terminates_at_the_goal_and_truncates_at_its_limit():
    env = env_of(Config(env=xminigrid.make("MiniGrid-Empty-5x5", max_steps=6)))
    outcome = played(env, [0, 0, 1, 0, 0, *[1] * 6], count=1)
    assert np.flatnonzero(outcome.terminated).tolist() == [4]
    assert np.flatnonzero(outcome.truncated).tolist() == [10]
    assert_close(outcome.reward.sum(), 1 - 0.9 * 5 / 6)


@pytest.mark.parametrize("env", [GAME, "pgx/minatar-breakout", "xminigrid/MiniGrid-DoorKey-5x5"])
@pytest.mark.slow
def test_a_gpu_does_not_wait_for_them(env):
    assert not host_waits(jax.jit(jax.vmap(make_train(tiny_config(env)))).trace(keys(2)))
