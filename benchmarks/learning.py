"""Measure how well agents learn: `python -m benchmarks.learning [EXPERIMENT]`.

No setting was chosen on the seeds that are used here. More tables are in presets.py,
robots.py, players.py and claims.py.
"""

from collections import OrderedDict
from functools import cache, partial
from itertools import product
from statistics import NormalDist
from typing import Any

import gymnax
import jax
import numpy as np

from benchmarks import claims, contenders, harness, players, presets, robots
from benchmarks.harness import Experiment, Options, joined, with_interval
from benchmarks.pages import Row
from benchmarks.tasks import Catch, DarkCatch, EncodersOnly, PixelCatch
from benchmarks.workloads import SB3_DEFAULTS, shortened
from examples import rnd
from purejaxppo import (
    CNN,
    IMPALA,
    Config,
    Distill,
    Range,
    Symmetry,
    make_pbt,
    make_train,
    make_trainer,
    preset,
    rewards,
)
from purejaxppo.runs.analysis import aggregates
from purejaxppo.util.intervals import interquartile_mean
from purejaxppo.util.platforms import tracing_for

_CLASSIC = ("CartPole-v1", "Acrobot-v1", "Pendulum-v1")
_CONTROL = {"normalize_obs": True, "ent_coef": 0.0, "num_envs": 64, "num_steps": 32}
_GAME = {"activation": "relu", "num_envs": 64, "num_steps": 32, "gae_lambda": 0.8}

DEFAULTS = {
    f"{env}, {path}": Config(env=env, total_timesteps=300_000, kernel=kernel)
    for env in _CLASSIC
    for path, kernel in (("fused", "auto"), ("plain JAX", "xla"))
}

PRECISION = {env: Config(env=env, total_timesteps=300_000) for env in _CLASSIC}
PRECISION["Breakout-MinAtar"] = Config(env="Breakout-MinAtar", total_timesteps=500_000, **_GAME)

UNTUNED = {name: name for name in ("FourRooms-misc", "Snake-misc", "Reacher-misc", "Swimmer-misc")}
UNTUNED["PixelCatch"] = PixelCatch()

SUITES = {
    "MemoryChain-bsuite, GRU": Config(
        env="MemoryChain-bsuite", network="gru", total_timesteps=100_000
    ),
    "MemoryChain-bsuite": Config(env="MemoryChain-bsuite", total_timesteps=100_000),
    "Breakout-MinAtar, CNN": Config(
        env="Breakout-MinAtar", network="cnn", total_timesteps=500_000, learning_rate=0.003, **_GAME
    ),
    "brax/ant, spring backend": Config(
        env="brax/ant",
        env_kwargs={"backend": "spring"},
        total_timesteps=500_000,
        initial_std=0.4,
        gamma=0.97,
        **_CONTROL,
    ),
    "playground/CartpoleBalance": Config(
        env="playground/CartpoleBalance", total_timesteps=500_000, **_CONTROL
    ),
    "jumanji/Snake-v1, 6 x 6, 200 steps": Config(
        env="jumanji/Snake-v1",
        env_kwargs={"num_rows": 6, "num_cols": 6, "time_limit": 200},
        total_timesteps=500_000,
        **_GAME,
    ),
    "navix/Navix-Empty-Random-8x8-v0, 50 steps": Config(
        env="navix/Navix-Empty-Random-8x8-v0",
        env_kwargs={"max_steps": 50},
        total_timesteps=300_000,
        normalize_obs=True,
    ),
    "craftax/Craftax-Classic-Symbolic-v1": Config(
        env="craftax/Craftax-Classic-Symbolic-v1", total_timesteps=200_000, **_GAME
    ),
}

_MEMORY_CHAIN = Config(
    env="MemoryChain-bsuite",
    env_params={"memory_length": 10},
    hidden_sizes=(32,),
    total_timesteps=60_000,
    num_steps=24,
    num_minibatches=2,
    learning_rate=0.003,
    eval_every=1000,
)
HARD_TASKS = {  # a config and its number of seeds
    "DeepSea, PPO": (rnd.config, 32),
    "DeepSea, PPO with RND": (rnd.config.replace(extensions=[rnd.RND()]), 32),
    "MemoryChain, MLP": (_MEMORY_CHAIN, 8),
    "MemoryChain, GRU": (_MEMORY_CHAIN.replace(network="gru"), 8),
    "MemoryChain, LSTM": (_MEMORY_CHAIN.replace(network="lstm"), 8),
    "MemoryChain, transformer": (_MEMORY_CHAIN.replace(network="transformer"), 8),
}

RANDOMISED = {"length": Range(0.1, 2, log=True), "force_mag": Range(3, 30, log=True)}
_OUTSIDE_THE_RANGES = list(product((0.08, 2.5), (2.5, 35)))
PHYSICS = {  # pairs of `length` and `force_mag`
    "0.5, 10 (the usual)": [(0.5, 10)],
    **{f"{length}, {force}": [(length, force)] for length, force in _OUTSIDE_THE_RANGES},
    "The mean of those four": _OUTSIDE_THE_RANGES,
}

_DARK = Config(
    env=DarkCatch(),
    total_timesteps=100_000,
    num_envs=32,
    num_steps=18,
    num_minibatches=4,
    learning_rate=0.002,
    activation="relu",
    hidden_sizes=(64,),
    shared_trunk=True,
)
PIXELS = {
    "`CNN()`": _DARK.replace(network="cnn"),
    '`CNN(memory="gru")`': _DARK.replace(network=CNN(memory="gru")),
    '`CNN(memory="lstm")`': _DARK.replace(network=CNN(memory="lstm")),
    '`CNN(memory="transformer")`': _DARK.replace(network=CNN(memory="transformer")),
    '`IMPALA(channels=(8,), memory="gru")`': _DARK.replace(
        network=IMPALA(channels=(8,), memory="gru")
    ),
}

_ENCODERS = Config(env=EncodersOnly(), total_timesteps=300_000, normalize_obs=True, obs_history=4)
_MIRROR = Symmetry(lambda board: board[:, ::-1], lambda action: 2 - action)
_ONE_SIDED = Config(env=Catch(), env_params={"columns": 3}, total_timesteps=100_000)
DEPLOYMENT = {  # a config with the setting, and the changes that take it away
    "`obs_history=4`": (_ENCODERS, {"obs_history": 1}),
    "`action_delay=3`": (_ENCODERS.replace(action_delay=3), {"action_delay": 0}),
    "`Symmetry`": (_ONE_SIDED.replace(extensions=[_MIRROR]), {"extensions": []}),
    "`Distill`": (_ENCODERS.replace(total_timesteps=10_240), None),  # whose teacher trains first
}

PBT = {
    env: Config(env=env, total_timesteps=102_400, hidden_sizes=(32, 32))
    for env in ("Pendulum-v1", "Acrobot-v1")
}
PBT_SPACE = {
    "learning_rate": Range(1e-5, 3e-2, log=True),
    "gamma": Range(0.9, 0.999),
    "gae_lambda": Range(0.7, 1.0),
    "ent_coef": Range(1e-4, 0.1, log=True),
}

_GYMNASIUM_STEPS = {"CartPole-v1": 100_000, "Acrobot-v1": 100_000, "LunarLander-v3": 300_000}
GYMNASIUM = {
    env: Config(env=f"gymnasium/{env}", total_timesteps=steps, **SB3_DEFAULTS)
    for env, steps in _GYMNASIUM_STEPS.items()
}

# How GAIL's and AIRL's settings differ from the preset's.
IMITATION = {"CartPole-v1": {"total_timesteps": 200_000}, "Pendulum-v1": {"learning_rate": 0.002}}


def _train_and_evaluate(config: Config, seeds: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each seed's training returns, and its greedy return over 128 episodes."""
    train, trainer = make_train(config), make_trainer(config)

    def one_seed(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        train_key, evaluation_key = jax.random.split(key)
        out = train(train_key)
        evaluation = trainer.evaluate(out.state, evaluation_key)
        return out.metrics["episode_return"], evaluation.returns.mean()

    keys = jax.random.split(jax.random.key(seed), seeds)
    return jax.device_get(jax.jit(jax.vmap(one_seed))(keys))


def defaults(config: Config, options: Options) -> Row:
    """Show the learning curve at five points, and the final greedy return."""
    curves, greedy = _train_and_evaluate(shortened(config, options.length), seeds=8, seed=2026)
    first = np.argmax(np.isfinite(curves).all(axis=0))
    curve = interquartile_mean(curves[:, np.linspace(first, curves.shape[1] - 1, 5).astype(int)])
    return {
        "Training return, from start to end": joined(curve, ".0f", ", "),
        "Greedy return": f"{interquartile_mean(greedy):.1f}",
        "Worst seed": f"{greedy.min():.1f}",
    }


def precision(config: Config, options: Options) -> Row:
    """Train the same seeds in both precisions, with the program that a GPU gets."""
    config = shortened(config, options.length).replace(kernel="xla")
    with tracing_for("gpu"):
        _, exact = _train_and_evaluate(config, seeds=16, seed=2027)
        _, rounded = _train_and_evaluate(config.replace(precision="bfloat16"), seeds=16, seed=2027)
    return {
        "Steps": config.total_timesteps,
        "float32": with_interval(exact),
        "bfloat16": with_interval(rounded),
        "Paired difference": with_interval(rounded - exact),
    }


def untuned(env: Any, options: Options) -> Row:
    """Compare `Config`'s defaults with the settings that `preset` picks from the spaces."""
    configs = {
        "`Config(env=...)`": Config(env=env, total_timesteps=200_000),
        "`preset(...)`": preset(env, total_timesteps=200_000),
    }
    row = {}
    for name, config in configs.items():
        _, greedy = _train_and_evaluate(shortened(config, options.length), seeds=4, seed=2028)
        row[name] = float(interquartile_mean(greedy))
    return row


def suite(config: Config, options: Options) -> Row:
    """Return the mean return with sampled actions, before and after training."""
    config = shortened(config, options.length)
    trainer = make_trainer(config)
    train_keys, evaluation_keys = jax.random.split(jax.random.key(2026), (2, 3))
    evaluate = jax.jit(jax.vmap(partial(trainer.evaluate, num_episodes=64, greedy=False)))
    start = jax.jit(jax.vmap(trainer.init))(train_keys)
    end = jax.jit(jax.vmap(partial(trainer.run, num_updates=config.num_updates)))(start).state
    return {
        "Steps": config.num_updates * config.batch_size,
        "Untrained": float(evaluate(start, evaluation_keys).returns.mean()),
        "Trained, 3 seeds": joined(evaluate(end, evaluation_keys).returns.mean(1), ",.2f", ", "),
    }


def hard_task(case: tuple[Config, int], options: Options) -> Row:
    """Count the seeds whose last greedy return is above 0.9."""
    config, seeds = case
    train = jax.jit(jax.vmap(make_train(shortened(config, options.length))))
    returns = train(jax.random.split(jax.random.key(2031), seeds)).metrics["eval_return"][:, -1]
    return {"Seeds that solve it": f"{(returns > 0.9).sum()} of {seeds}"}


def pixels(config: Config, options: Options) -> Row:
    """Give 4 seeds' greedy returns."""
    _, greedy = _train_and_evaluate(shortened(config, options.length), seeds=4, seed=2042)
    return {"Each seed": joined(greedy, ".2f", ", ")}


def coverage(seeds: int, options: Options) -> Row:
    """Count how often the aggregates' intervals hold the true values, in simulated studies."""
    rng, centres = np.random.default_rng(2042), np.linspace(-3, 3, 6)[:, None]
    truths = 0.5, NormalDist().cdf(0.5 / 2**0.5), 0.5  # the first and last, by symmetry about 0.5
    covered = []
    for _ in range(round(1000 * options.length)):
        ours, theirs = (rng.normal(centres + gain, size=(6, seeds)) for gain in (0.5, 0))
        found = [
            aggregates.aggregate_iqm(ours),
            aggregates.probability_of_improvement(ours, theirs),
            [x[0] for x in aggregates.performance_profile(ours, np.array([0.5]))[1:]],
        ]
        covered.append([low <= x <= high for x, (_, low, high) in zip(truths, found, strict=True)])
    names = "IQM", "Probability of improvement", "A point of the profile"
    return {name: f"{x:.0%}" for name, x in zip(names, np.mean(covered, axis=0), strict=True)}


@cache
def _cartpole_players(length: float) -> list[Any]:
    """Train CartPole agents once for all the cases: plainly, and with randomised physics."""
    plain = shortened(preset("CartPole-v1", total_timesteps=200_000, learning_rate=0.004), length)
    configs = plain, plain.replace(randomize=RANDOMISED)
    return [presets.player(config, seeds=16, episodes=128) for config in configs]


def randomised(physics: list[tuple[float, float]], options: Options) -> Row:
    """Compare the plain and the randomised agents on these physics."""
    params = [{"length": float(x), "force_mag": float(y)} for x, y in physics]
    plain, varied = (
        np.mean([play(x) for x in params], axis=(0, 2))
        for play in _cartpole_players(options.length)
    )
    return {
        "Plain": f"{interquartile_mean(plain):.0f}",
        "Randomised": f"{interquartile_mean(varied):.0f}",
        "Paired gain": with_interval(varied - plain, 0),
    }


def deployment(case: tuple[Config, dict[str, Any] | None], options: Options) -> Row:
    """Train the same seeds with a setting and without it, and play both on the same task."""
    config, removal = shortened(case[0], options.length), case[1]
    if removal is None:
        teaching = _ENCODERS.replace(privileged_actor=True, obs_history=1)
        taught = jax.jit(make_train(shortened(teaching, options.length)))(jax.random.key(0)).state
        config = config.replace(extensions=[Distill(make_trainer(teaching).policy(taught))])
        removal = {"extensions": []}

    def greedy_returns(training: Config) -> np.ndarray:
        trainer = make_trainer(training)
        tester = make_trainer(training.replace(action_delay=config.action_delay, env_params=None))

        def one_seed(key: jax.Array) -> jax.Array:
            train_key, test_key = jax.random.split(key)
            policy = trainer.policy(make_train(training)(train_key).state)
            return tester.evaluate(tester.init(test_key, policy=policy), test_key).returns.mean()

        return np.array(jax.jit(jax.vmap(one_seed))(jax.random.split(jax.random.key(2035), 8)))

    plain, helped = greedy_returns(config.replace(**removal)), greedy_returns(config)
    digits = 0 if helped.max() > 1 else 2
    return {
        "Steps": config.num_updates * config.batch_size,
        "Without": f"{interquartile_mean(plain):.{digits}f}",
        "With": f"{interquartile_mean(helped):.{digits}f}",
        "Worst seeds": joined([plain.min(), helped.min()], f".{digits}f"),
        "Paired gain": with_interval(helped - plain, digits),
    }


def pbt(config: Config, options: Options) -> Row:
    """Compare PBT with random search: the same population, with no member replaced."""
    config = shortened(config, options.length)
    trainer = make_trainer(config)

    def winners_returns(**settings: float) -> np.ndarray:
        search = make_pbt(config, PBT_SPACE, population=16, **settings)

        @jax.jit
        def winners_return(key: jax.Array) -> jax.Array:
            search_key, evaluation_key = jax.random.split(key)
            winner = jax.tree.map(lambda x: x[0], search(search_key).state)
            return trainer.evaluate(winner, evaluation_key).returns.mean()

        return np.array([winners_return(key) for key in jax.random.split(jax.random.key(2026), 8)])

    evolved, searched = winners_returns(), winners_returns(replace_fraction=0)
    return {
        "PBT": with_interval(evolved),
        "Random search": with_interval(searched),
        "Paired difference": with_interval(evolved - searched),
        "PBT wins": f"{(evolved > searched).sum()} of {len(evolved)}",
    }


def beside_sb3(config: Config, options: Options) -> Row:
    """Return the greedy returns of 3 seeds of each library, over 32 episodes."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    config = shortened(config, options.length)
    train = jax.jit(make_train(config))
    evaluate = jax.jit(partial(make_trainer(config).evaluate, num_episodes=32))
    ours, theirs = [], []
    for seed in range(3):
        key = jax.random.key(seed)
        ours.append(evaluate(train(key).state, jax.random.fold_in(key, 1)).returns.mean())
        envs = make_vec_env(config.env.removeprefix("gymnasium/"), 8, seed=seed + 100)
        mean, _ = evaluate_policy(contenders.train_sb3(config, seed), envs, 32)
        theirs.append(mean)
    return {
        "Steps": config.total_timesteps,
        "Our returns": joined(ours, ".0f", ", "),
        "SB3's returns": joined(theirs, ".0f", ", "),
    }


def learned_rewards(name: str, options: Options) -> Row:
    """Score agents that never see the reward. Each seed has its own expert and demonstrations."""
    config = shortened(preset(name), options.length)
    env, params = gymnax.make(name)

    def at_random(obs: Any, key: jax.Array) -> jax.Array:
        return env.action_space(params).sample(key)

    def trained(config: Config, key: jax.Array) -> Any:
        return make_trainer(config).policy(make_train(config)(key).state)

    def true_return(policy: Any, key: jax.Array) -> jax.Array:
        return rewards.record(config, policy, key, 128).returns.mean()

    def from_demonstrations(key: jax.Array) -> dict[str, jax.Array]:
        expert_key, record_key, learner_key, fresh_key, test_key = jax.random.split(key, 5)
        agents = {"Random": at_random, "Expert": trained(config, expert_key)}
        played = rewards.record(config, agents["Expert"], record_key, 10)
        agents["Cloning"], _ = rewards.clone(config, played, learner_key)
        learner = shortened(preset(name, **IMITATION[name]), options.length)
        for method in (rewards.GAIL, rewards.AIRL):
            imitation = learner.replace(reward=method(played))
            agents[method.__name__], reward, _ = rewards.imitate(imitation, learner_key)
        agents["AIRL's frozen reward"] = trained(config.replace(reward=reward), fresh_key)
        # An OrderedDict, because JAX sorts the keys of a dict.
        return OrderedDict((x, true_return(agent, test_key)) for x, agent in agents.items())

    def from_preferences(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        record_key, label_key, clone_key, model_key, tune_key, test_key = jax.random.split(key, 6)
        pieces = rewards.record(config, at_random, record_key, 4000, max_steps=25)
        preferences = rewards.simulate_preferences(pieces, label_key, 5.0)
        reference, _ = rewards.clone(config, pieces, clone_key, steps=200)
        model, metrics = rewards.fit_reward_model(config, preferences, model_key)
        tuning = config.replace(reward=rewards.KLPenalty(reference, model, beta=0.01))
        return true_return(trained(tuning, tune_key), test_key), metrics["held_out_accuracy"]

    keys, raw = jax.random.split(jax.random.key(2031), 8), {}
    returns = jax.jit(jax.vmap(from_demonstrations))(keys)
    if name == "Pendulum-v1":  # every step of CartPole pays 1, so its segments can't be ranked
        returns["Preferences"], accuracy = jax.jit(jax.vmap(from_preferences))(keys)
        raw["held_out_accuracy"] = float(accuracy.mean())
    row = {agent: f"{interquartile_mean(np.array(x)):.1f}" for agent, x in returns.items()}
    random, expert = returns.pop("Random"), returns.pop("Expert")
    for agent, x in returns.items():
        row[agent] += f" ({((x - random) / (expert - random)).min():.0%})"
    return row | {"raw": raw}


EXPERIMENTS = {
    "defaults": Experiment("Environment", DEFAULTS, defaults),
    "precision": Experiment("Environment", PRECISION, precision),
    "untuned": Experiment("Environment", UNTUNED, untuned),
    "suites": Experiment("Environment", SUITES, suite),
    "extensions": Experiment("Task and agent", HARD_TASKS, hard_task),
    "pixels": Experiment("Network", PIXELS, pixels),
    "coverage": Experiment("Seeds", {str(x): x for x in (3, 5, 10, 20)}, coverage),
    "randomised": Experiment("`length`, `force_mag`", PHYSICS, randomised),
    "deployment": Experiment("Setting", DEPLOYMENT, deployment),
    "pbt": Experiment("Environment", PBT, pbt),
    "gymnasium": Experiment("Environment", GYMNASIUM, beside_sb3),
    "rewards": Experiment("Environment", {name: name for name in IMITATION}, learned_rewards),
    "claims": Experiment("Run", claims.CONDITIONS, claims.measure, claims.draw),
    **presets.EXPERIMENTS,
    **robots.EXPERIMENTS,
    **players.EXPERIMENTS,
}

if __name__ == "__main__":
    harness.run("learning", EXPERIMENTS)
