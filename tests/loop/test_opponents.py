"""Games against a frozen policy or past selves, and teams with their own networks."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pgx
import pgx.kuhn_poker
import pytest
from scipy import stats

from purejaxppo import (
    GRU,
    Config,
    EpisodeStats,
    PastSelves,
    Range,
    load_policy,
    make_pbt,
    make_sharded_trainer,
    make_train,
    make_trainer,
    runs,
)
from purejaxppo.cli import main
from purejaxppo.loop.opponents import GameAgainst, alone
from tests.envs.test_teams import Relay
from tests.helpers import (
    assert_close,
    assert_programs_agree,
    assert_same_bits,
    keys,
    pick,
    random_policy,
    recorded_updates,
    tiny_config,
)

KEY, GAME, POKER = jax.random.key(0), "pgx/tic_tac_toe", "pgx/kuhn_poker"
TEAMS = {"small": "short", "large": "l*"}


def preferring(config, order):
    """A policy that always takes the first legal action of `order`, or one for each team."""
    policy = random_policy(config)
    params = jax.tree.map(np.zeros_like, policy.params)
    actors = [params["actor"][x] for x in order] if config.teams else [params["actor"]]
    for actor, own in zip(actors, order.values() if config.teams else [order], strict=True):
        actor["output"]["bias"][list(own)] = 100.0 * np.arange(len(own), 0, -1)
    actions = make_trainer(config).env.default_actions
    return policy.replace(params=params, actions=actions)


class Unequal(Relay):
    """Both agents are paid for their actions, in opposite ways and on very different scales."""

    def step_env(self, key, time, actions):
        paid = {"short": 1e-3 * (actions["short"] == 0), "long": 1e3 * (actions["long"] == 1)}
        dones = dict.fromkeys(["short", "long", "__all__"], time >= 3)
        return self.get_obs(time + 1), time + 1, paid, dones, {}

    def get_obs(self, time):
        return {"short": jnp.ones(1), "long": jnp.ones(1)}


def test_a_step_is_the_agents_move_and_the_reply_from_either_seat():
    """Each plays along a row of its own, so whoever is first wins on their third move."""
    config = tiny_config(GAME)
    rival = preferring(config, [3, 4, 5])
    env = GameAgainst.around(make_trainer(config).env).facing(alone(rival))

    def step(envs, move):
        after, outcome = env.step(keys(2), envs, jnp.full(2, move), None, restart=False)
        return after, (envs.obs, outcome)

    play = jax.jit(lambda: jax.lax.scan(step, env.reset(keys(2), None), jnp.arange(3))[1])
    obs, outcome = play()
    assert outcome.reward.T.tolist() == [[0, 0, 1], [0, -1, 0]]
    assert outcome.terminated.T.tolist() == [[False, False, True], [False, True, True]]
    board = env.observations.unflatten(obs)["obs"].reshape(3, 2, 9, 2)
    assert [np.flatnonzero(x).tolist() for x in board[1, 1].T] == [[0], [3, 4]]  # ours, and theirs


@pytest.mark.slow
def test_evaluation_against_an_opponent_gives_the_games_own_results_by_seat():
    config = tiny_config(POKER)
    trainer, bets, passes = make_trainer(config), *(preferring(config, [x]) for x in (0, 1))
    evaluate = jax.jit(lambda a, b: trainer.evaluate(a, KEY, 2000, opponent=b))
    assert set(evaluate(bets, passes).returns.tolist()) == {1}  # the other always folds
    assert set(evaluate(passes, bets).returns.tolist()) == {-1}
    showdowns = evaluate(bets, bets)
    assert set(showdowns.returns.tolist()) == {-2, 2}
    assert showdowns.win_rate().low < 0.5 < showdowns.win_rate().high

    config = tiny_config(GAME)
    top, middle = preferring(config, [0, 1, 2]), preferring(config, [3, 4, 5])
    found = make_trainer(config).evaluate(top, KEY, 4, opponent=middle)
    assert (found.returns.tolist(), found.lengths.tolist()) == ([1, -1, 1, -1], [3, 2, 3, 2])


class Folding(pgx.kuhn_poker.KuhnPoker):
    """The first player's pass is a fold, so a game may end before the second has moved."""

    def _step(self, state, action, key):
        after, folds = super()._step(state, action, key), (state._step_count == 1) & (action == 1)
        lost = jnp.ones(2).at[state.current_player].set(-1)
        return after.replace(
            terminated=after.terminated | folds, rewards=jnp.where(folds, lost, after.rewards)
        )


@pytest.mark.slow
def test_a_game_that_ends_in_the_opponents_opening_counts():
    config = tiny_config(Folding(), num_envs=16, normalize_reward=False)
    folds = preferring(config, [1])
    found = make_trainer(config).evaluate(folds, KEY, 4, opponent=folds)
    assert found.returns.tolist() == [-1, 1, -1, 1]

    (update,) = recorded_updates(config.replace(opponents=folds), 1)
    # The agent loses only by folding first, and every game is one of its steps.
    assert update.rollout.terminated.all()
    assert 0.15 < (update.rollout.reward[1:] == -1).mean() < 0.35


def test_the_win_rate_has_wilsons_interval():
    found = EpisodeStats(np.array([1, 2, 0, -1, 1, 1, 1]), None).win_rate()
    assert_close(tuple(found), (5 / 7, *stats.binomtest(5, 7).proportion_ci(method="wilson")))


@pytest.mark.slow
def test_training_rolls_out_both_seats_and_learns_to_beat_a_frozen_policy():
    config = Config(env=GAME, num_envs=32, num_steps=16, learning_rate=0.01, hidden_sizes=(32,))
    rival = preferring(config, [4, 3, 5, 0, 1, 2, 6, 7, 8])
    config = config.replace(opponents=rival, total_timesteps=20_000)
    (update,) = recorded_updates(config.replace(normalize_reward=False), 1)
    stones = update.policy.observations.unflatten(update.rollout.obs)["obs"].sum((2, 3))
    behind = stones[..., 1] - stones[..., 0]  # 1 where the opponent began
    assert set(behind.ravel().tolist()) == {0, 1}
    assert 0.3 < behind[8:].mean() < 0.7
    assert set(update.rollout.reward[update.rollout.terminated].tolist()) >= {-1, 1}
    assert not update.rollout.reward[~update.rollout.terminated].any()

    state = jax.jit(make_train(config))(KEY).state
    found = make_trainer(config).evaluate(state, KEY, 2, greedy=True, opponent=rival)
    assert found.returns.tolist() == [1, 1]


@pytest.mark.slow
def test_each_past_self_plays_in_its_own_environments_and_the_oldest_is_replaced():
    config = tiny_config(
        POKER, num_envs=6, opponents=PastSelves(size=3, every=2), total_timesteps=480
    )
    updates = recorded_updates(config, 9)
    pool = updates[-1].state.extensions.common["opponents"]
    for slot, done in enumerate([6, 8, 4]):
        assert_same_bits(pick(pool, slot).params, updates[done].policy.params)

    trainer = make_trainer(config)
    bets, passes = (preferring(config, [x]) for x in (0, 1))
    env = trainer.env.facing(jax.tree.map(lambda *x: jnp.stack(x), passes, bets, passes))
    envs = jax.jit(trainer.init)(KEY).envs
    _, outcome = jax.jit(lambda envs: env.step(keys(6), envs, jnp.zeros(6, int), None))(envs)
    assert np.abs(outcome.reward).tolist() == [1, 2, 1] * 2  # only the one that bets calls
    with pytest.raises(ValueError, match="no pool of 2"):
        make_trainer(config.replace(opponents=PastSelves(size=2))).run(updates[0].state, 1)


@pytest.mark.slow
def test_a_recurrent_players_memory_has_its_own_turns_of_this_game_alone():
    config = tiny_config(GAME, network=GRU(size=4), opponents=PastSelves(size=1, every=1))
    trainer, game, policy = make_trainer(config), pgx.make("tic_tac_toe"), random_policy(config)
    policy = policy.replace(params=jax.tree.map(lambda x: 5 * x, policy.params))
    other = policy.replace(params=jax.tree.map(np.negative, policy.params))
    act, move = jax.jit(type(policy).step), jax.jit(game.step)

    def by_hand(first, second):
        now, carries, moves = game.init(KEY), [policy.initial_carry()] * 2, 0
        starter = int(now.current_player)
        while not now.terminated:
            obs = {"obs": now.observation, "action_mask": now.legal_action_mask}
            action, carries[moves % 2] = act((first, second)[moves % 2], obs, carries[moves % 2])
            now, moves = move(now, action), moves + 1
        return float(now.rewards[starter]), moves, carries

    (there, long, _), (back, longer, carries) = by_hand(policy, other), by_hand(other, policy)
    found = trainer.evaluate(policy, KEY, 2, greedy=True, opponent=other)
    assert found.returns.tolist() == [there, -back]
    assert found.lengths.tolist() == [(long + 1) // 2, longer // 2]

    env = replace(trainer.env, greedy=True).facing(alone(other))
    step = jax.jit(lambda envs, action: env.step(keys(2), envs, action, None))
    envs, carry = env.reset(keys(2), None), policy.initial_carry()
    opening = pick(envs.rival.carry, 1)
    assert opening["actor"].any()
    assert not envs.rival.carry["actor"][0].any()
    for _ in range(longer // 2):
        action, carry = policy.step(env.observations.unflatten(envs.obs), carry)
        envs, outcome = step(envs, action)
    assert_close(pick(carry, 1), carries[1], atol=1e-5)
    assert outcome.terminated[1]
    fresh = opening if envs.rival.seat[1] < 0 else policy.initial_carry()
    assert_close(pick(envs.rival.carry, 1), fresh, atol=1e-5)


@pytest.mark.slow
def test_runs_with_opponents_resume_and_meet_in_a_match(tmp_path, capsys):
    flags = "--no-preset --num-envs 4 --num-steps 8 --num-minibatches 2 --hidden-sizes 8 --seeds 2"
    flags += " --network gru --opponents past_selves --opponents.size 2 --opponents.every 1"
    flags += " --no-anneal-lr --total-timesteps"
    for name, steps in [("whole", 128), ("[b]", 64)]:
        main(["train", POKER, *flags.split(), str(steps), "--out", str(tmp_path / name)])
    main(["resume", str(tmp_path / "[b]"), "--total-timesteps", "128"])
    (_, whole), (_, resumed) = (runs.load(tmp_path / name) for name in ("whole", "[b]"))
    assert_same_bits(resumed, whole)

    config = tiny_config(POKER)
    bets = preferring(config, [0])
    config = config.replace(opponents=bets)
    state = jax.jit(make_train(config))(KEY)
    state = state._replace(state=state.state.replace(params=preferring(config, [1]).params))
    passes = runs.save(config, state, tmp_path / "passes")
    with pytest.raises(ValueError, match="opponents object has other data"):
        runs.load(passes, config={"opponents": preferring(config, [1])})
    assert runs.load(passes, config={"opponents": bets})[0].opponents is bets

    capsys.readouterr()
    main(["match", *(str(tmp_path / x) for x in ("whole", "[b]", "passes")), "--episodes", "400"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "%" in line]
    assert [row[:3] for row in rows[:3]] == [
        ["whole", "[b]", "800"],
        ["whole", "passes", "400"],
        ["[b]", "passes", "400"],
    ]
    # It bets half the time and then wins. Otherwise the higher card does.
    assert 68 < float(rows[1][3].strip("%")) < 82


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"network": GRU(size=4), "kernel": "xla"}])
def test_each_team_learns_its_own_task_whatever_the_scale_of_the_others(changes, tmp_path):
    config = tiny_config(
        Unequal(), teams=TEAMS, total_timesteps=1600, learning_rate=0.03, **changes
    )
    trainer = make_trainer(config)
    state, metrics = jax.jit(make_train(config))(KEY)
    assert_close(metrics["episode_return/small"][-5:].mean(), 4e-3, rtol=0.1)
    assert_close(metrics["episode_return/large"][-5:].mean(), 4e3, rtol=0.1)
    assert_close(trainer.evaluate(state, KEY, 2, team="small").returns, np.full(2, 4e-3))

    trainer.policy(state).save(tmp_path / "policy.npz")
    policy = load_policy(tmp_path / "policy.npz")
    obs = {"obs": np.ones((2, 1)), "agent": np.array([1, 0]), "action_mask": np.ones((2, 3), bool)}
    assert policy.step(obs, policy.initial_carry())[0].tolist() == [1, 0]
    pytest.importorskip("jax2onnx")
    policy.export(tmp_path / "policy.onnx")  # which compares it with the policy


@pytest.mark.slow
def test_one_teams_rewards_never_reach_anothers_network():
    class Scaled:
        name = "scaled"

        def __init__(self, factor):
            self.factor = factor

        def after_rollout(self, update):
            is_long = update.obs["agent"] == 1
            return {"reward": jnp.where(is_long, self.factor * update.reward, update.reward)}

    config = tiny_config(Unequal(), teams=TEAMS, normalize_reward=False)
    train = jax.jit(lambda x: make_train(config.replace(extensions=[Scaled(x)]))(KEY).state.params)
    first, second = train(1.0), train(-7.0)
    assert_same_bits(first["actor"]["small"], second["actor"]["small"])
    assert_same_bits(first["critic"]["small"], second["critic"]["small"])
    assert (
        first["actor"]["large"]["output"]["bias"] != second["actor"]["large"]["output"]["bias"]
    ).any()


@pytest.mark.slow
def test_teams_learn_only_from_the_agents_that_the_opponent_does_not_play():
    config = tiny_config(Unequal(), teams=TEAMS, normalize_reward=False)
    good, bad = (preferring(config, {"small": [x], "large": [1 - x]}) for x in (0, 1))
    trainer = make_trainer(config)
    as_large = trainer.evaluate(bad, KEY, 2, opponent=good, team="large")
    assert as_large.returns.tolist() == [0, 0]
    assert_close(trainer.evaluate(good, KEY, 2, opponent=bad).returns, np.full(2, 4000.004))

    (update,) = recorded_updates(config.replace(opponents=good), 1)
    paid = update.rollout.reward.reshape(8, 4, 2).mean(0) / np.array([1e-3, 1e3])
    # The teams are sorted, so the large one learns in the even environments.
    assert_close(paid[::2, 0], np.ones(2))
    assert_close(paid[1::2, 1], np.ones(2))
    assert_close(update.metrics["episode_return/large"], 4e3 * paid[::2, 1].mean())
    assert update.metrics["episode_return/large"] < 3e3

    config = config.replace(opponents=bad, total_timesteps=3200, learning_rate=0.03)
    state = jax.jit(make_train(config.replace(normalize_reward=False)))(KEY).state
    assert (
        trainer.evaluate(trainer.policy(state), KEY, 2, team="large").returns.tolist() == [4e3] * 2
    )


@pytest.mark.slow
def test_a_match_of_teams_gives_each_teams_return_for_both_runs(tmp_path):
    config = tiny_config(Unequal(), teams=TEAMS)
    out = jax.jit(make_train(config))(KEY)
    for name, x in [("good", 0), ("bad", 1)]:
        params = preferring(config, {"small": [x], "large": [1 - x]}).params
        runs.save(config, out._replace(state=out.state.replace(params=params)), tmp_path / name)
    (found,) = runs.match(
        [tmp_path / "good", tmp_path / "bad"], num_episodes=8, config={"env": Unequal()}
    )
    assert_close(found.by_seat, {"large": (4e3, 0), "small": (4e-3, 0)})
    assert (found.wins.estimate, found.losses.estimate) == (1, 0)
    played = runs.evaluate(
        tmp_path / "good", num_episodes=2, team="small", config={"env": Unequal()}
    )
    assert_close(played.returns, np.full((1, 2), 4e-3))
    with pytest.raises(ValueError, match="mixes the teams"):
        runs.compare(out)


@pytest.mark.slow
@pytest.mark.devices(2)
@pytest.mark.parametrize("settings", [{"env": POKER}, {"env": Unequal(), "teams": TEAMS}])
def test_a_pool_trains_on_two_devices(settings):
    config = tiny_config(**settings, num_envs=8, opponents=PastSelves(size=2, every=2))
    state = jax.jit(make_sharded_trainer(config, 2, 2).train)(keys(1)).state
    pool = state.extensions.common["opponents"]
    assert_programs_agree(pick(pool.params, 0, 1), pick(state.params, 0))


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"env": "CartPole-v1", "opponents": "past_selves"}, "opponents is for a game"),
        ({"env": POKER, "opponents": "past_selves"}, "Raise num_envs to 8"),
        ({"env": POKER, "opponents": "selves"}, "Did you mean 'past_selves'"),
        ({"env": POKER, "opponents": PastSelves}, r"pass PastSelves\(\)"),
        ({"env": POKER, "network": "gru"}, r"opponents=PastSelves\(size=1, every=1\)"),
        ({"env": "CartPole-v1", "teams": TEAMS}, "several agents"),
        ({"env": Relay(), "teams": {"a": "short", "b": "lnog"}}, "matches none of: short, long"),
        ({"env": Relay(), "teams": {"a": "*", "b": "long"}}, "long is in a and b"),
        ({"env": Relay(), "teams": {"a": "*"}}, "two or more teams"),
        ({"env": Relay(), "teams": TEAMS, "algorithm": "trpo"}, "can't be used with teams"),
        (
            {"env": Relay(), "teams": TEAMS, "opponents": PastSelves(size=1), "num_envs": 3},
            "a multiple of 4",
        ),
    ],
)
def test_what_cannot_be_played_is_refused(settings, problem):
    with pytest.raises(ValueError, match=problem):
        make_trainer(tiny_config(**settings))


def test_returns_against_moving_opponents_rank_nothing():
    space = {"gamma": Range(0.9, 1)}
    with pytest.raises(ValueError, match="purejaxppo match"):
        make_pbt(tiny_config(Relay(), teams=TEAMS), space, population=2)
    with pytest.raises(ValueError, match="can't rank"):
        make_pbt(tiny_config(POKER, opponents=PastSelves(size=2)), space, population=2)
    with pytest.raises(ValueError, match="Both need the same environment"):
        make_trainer(tiny_config(GAME, opponents=random_policy(tiny_config(POKER))))
