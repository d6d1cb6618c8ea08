"""Measure PPO on language models: `python -m benchmarks.language [EXPERIMENT]`.

The models come from the Hugging Face hub. No setting was chosen on the seeds that are used here.
"""

import multiprocessing
import random
import resource
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import harness, trl_peer
from benchmarks.harness import Experiment, Options, all_seconds, joined, time_alternately, timed
from benchmarks.pages import Row
from purejaxppo import language
from purejaxppo.language.episodes import padded
from purejaxppo.language.models.generation import generate

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_SUBJECTS = ("film", "movie", "book", "show", "plot", "acting", "ending", "music")
OPENINGS = [f"{x} {y} {z}" for x, y, z in product(("The", "This"), _SUBJECTS, ("was", "is"))]
SEEDS = {str(seed): seed for seed in (2051, 2052, 2053)}
_LAST = 10  # updates, over which a run's final figures are averaged
_TIMED_UPDATES = 3


@cache
def _sentiment_run(length: float) -> tuple[language.Config, Callable[[jax.Array], Any]]:
    config = language.Config(prompts=OPENINGS)
    config = config.replace(total_episodes=round(length * config.total_episodes))
    train, reward = jax.jit(language.make_train(config)), language.load_classifier(SST2, "POSITIVE")
    return config, partial(train, model=language.load(GPT2), reward=reward)


def sentiment(seed: int, options: Options) -> Row:
    """Make distilgpt2 positive, with the default settings."""
    config, train = _sentiment_run(options.length)
    metrics = jax.device_get(train(jax.random.key(seed)).metrics)
    return {
        "Episodes": config.total_episodes,
        "Score in the first update": float(metrics["score"][0]),
        "Score at the end": float(metrics["score"][-_LAST:].mean()),
        "KL at the end": float(metrics["kl"][-_LAST:].mean()),
        "The first ratio's largest error": f"{metrics['first_ratio_error'].max():.0e}",
        "raw": {name: metrics[name].astype(float).round(4).tolist() for name in ("score", "kl")},
    }


def sums() -> list[dict[str, Any]]:
    """Return questions in a fixed random order. No pair of numbers comes twice, in any order."""
    pairs = [(x, y) for x in range(10, 50) for y in range(1, 10)]
    random.Random(0).shuffle(pairs)
    system = {"role": "system", "content": "Be brief."}
    return [
        {"prompt": [system, {"role": "user", "content": f"What is {x} + {y}?"}], "answer": x + y}
        for x, y in pairs
    ]


def has_only_the_answer(prompts: Any, responses: list[str], answer: list[int]) -> list[bool]:
    """The response must end with the sum, as in `17 + 5 = 22.` Digits after it make it wrong."""
    last_words = [text.strip().rstrip(".").rpartition(" ")[2] for text in responses]
    return [word == str(x) for word, x in zip(last_words, answer, strict=True)]


def checked(seed: int, options: Options) -> Row:
    """Tune SmolLM2 on sums, and score it on 96 that it didn't train on."""
    model, (unseen, seen) = language.load(SMOL), (sums()[:96], sums()[96:])
    episodes = round(options.length * 512)
    config = language.Config(prompts=seen, total_episodes=episodes, response_length=12)
    train, key = jax.jit(language.make_train(config)), jax.random.key(seed)
    out = train(key, model, language.text_reward(has_only_the_answer))
    row: Row = {"Episodes": episodes}
    for name, temperature in (("Sampled", 1.0), ("Greedy", 0.0)):
        shares = []
        for each in (model, model.with_state(out.state)):
            responses = each.generate(unseen, key, 12, temperature=temperature)
            shares.append(
                np.mean(has_only_the_answer((), responses, [x["answer"] for x in unseen]))
            )
        row[f"{name}, before and after"] = joined(shares, ".0%", " to ")
    return row | {"KL at the end": float(out.metrics["kl"][-3:].mean())}


def _our_seconds(baseline: str) -> list[float]:
    """Return the seconds for each update, in each of two runs after compiling."""
    model = language.load(GPT2)
    # A reward costs the same whatever its weights are. This one has its own copy, as TRL's does.
    reward = language.LanguageRewardModel(language.load(GPT2), jnp.ones(768) / 768, jnp.float32(0))
    config = language.Config(
        prompts=OPENINGS, total_episodes=32 * _TIMED_UPDATES, baseline=baseline
    )
    arguments = jax.random.key(0), model, reward
    train = jax.jit(language.make_train(config)).lower(*arguments).compile()
    return [timed(lambda: train(*arguments))[0] / _TIMED_UPDATES for _ in range(2)]


def _with_peak(function: Callable[..., list[float]], *arguments: Any) -> tuple[list[float], float]:
    return function(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def beside_trl(is_equal_work: bool, options: Options) -> Row:
    """Time an update of each library, in a process of its own so that its memory is its own."""
    calls = {
        "ours": (_our_seconds, "critic" if is_equal_work else "value_head"),
        "TRL": (trl_peer.seconds_per_update, GPT2, OPENINGS, is_equal_work, _TIMED_UPDATES),
    }
    seconds, peaks = {}, {}
    for name, call in calls.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds[name], peaks[name] = process.submit(_with_peak, *call).result()
    ours, theirs = map(statistics.median, seconds.values())
    return {
        "Episodes per second": joined([32 / ours, 32 / theirs], ".1f"),
        "Ratio": theirs / ours,
        "Peak memory, GiB": joined(peaks.values(), ".1f"),
        "raw": seconds,
    }


def generation(name: str, options: Options) -> Row:
    """Time 32 responses of 16 tokens and of 160, which EOS doesn't stop."""
    model = language.load(name)
    prompts = padded([model.encode(text) for text in OPENINGS], at_start=True)
    arguments, calls = (model.weights, *prompts, jax.random.key(0)), {}
    for length in (16, 160):
        sample = partial(generate, model.architecture, length=length, eos_ids=(), temperature=1.0)
        calls[str(length)] = partial(jax.jit(sample).lower(*arguments).compile(), *arguments)
    timings = time_alternately(calls, options.repeats)
    short, long = (timing.median for timing in timings.values())
    row = {"16 tokens, s": short, "160 tokens, s": long, "Ratio": long / short}
    return row | {"raw": all_seconds(timings)}


EXPERIMENTS = {
    "sentiment": Experiment("Seed", SEEDS, sentiment),
    "checked": Experiment("Seed", SEEDS, checked),
    "trl": Experiment("Critics", {"Each library's own": False, "Equal work": True}, beside_trl),
    "generation": Experiment("Model", {name: name for name in (GPT2, SMOL)}, generation),
}

if __name__ == "__main__":
    harness.run("language", EXPERIMENTS)
