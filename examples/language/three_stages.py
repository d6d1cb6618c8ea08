"""Teach distilgpt2 to answer a shop's complaints: demonstrations, a reward model, then PPO.

Run it as `python three_stages.py [MODEL]`. It writes its data and results to `runs/shop`.

The data is model-labelled: a language model wrote the phrases below and sorted the replies into
helpful and unhelpful. No person has rated any of it.
"""

import json
import random
import sys
from pathlib import Path

import jax

from purejaxppo import language

ITEMS = ["kettle", "lamp", "chair", "phone", "jacket", "clock", "table", "radio", "tent", "bike"]
NEW_ITEMS = ["toaster", "mirror", "guitar", "camera"]  # which no stage trains on
FAULTS = ["arrived broken", "never came", "is the wrong size", "stopped working"]
HELPFUL = [" Sorry, we will replace the {}.", " Sorry, we will refund the {}."]
UNHELPFUL = [" That is not our problem.", " Go and buy another {}.", " We are too busy today."]


def complaint(item: str, fault: str) -> str:
    return f"Customer: My {item} {fault}.\nShop:"


def write_data(folder: Path) -> None:
    """Write JSON Lines files in TRL's layouts. Most demonstrations are unhelpful, on purpose."""
    choose = random.Random(0).choice
    rows: dict[str, list[dict[str, str]]] = {"demonstrations": [], "preferences": [], "prompts": []}
    for item in ITEMS * 16:
        prompt = {"prompt": complaint(item, choose(FAULTS))}
        reply, good, bad = (
            choose(x).format(item) for x in (HELPFUL + UNHELPFUL, HELPFUL, UNHELPFUL)
        )
        rows["demonstrations"].append(prompt | {"completion": reply})
        rows["preferences"].append(prompt | {"chosen": good, "rejected": bad})
        rows["prompts"].append(prompt)
    folder.mkdir(parents=True)
    for name, lines in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))


def show(stage: str, model: language.Model) -> None:
    """Print the share of replies about new items that are exactly one of the helpful ones."""
    cases = [(item, fault) for item in NEW_ITEMS for fault in FAULTS] * 4
    replies = model.generate([complaint(*case) for case in cases], jax.random.key(1), 12)
    pairs = zip(cases, replies, strict=True)
    helpful = sum(reply in [x.format(item) for x in HELPFUL] for (item, _), reply in pairs)
    print(f"{stage}: {helpful / len(cases):.0%} helpful. For example: {replies[0]!r}")


def main(name: str = "distilbert/distilgpt2", folder: Path = Path("runs/shop")) -> None:
    write_data(folder)
    key, model = jax.random.key(0), language.load(name)
    show("At the start", model)

    model = language.finetune(model, folder / "demonstrations.jsonl", key, progress=True)
    show("After fine-tuning", model)

    preferences = folder / "preferences.jsonl"
    reward, metrics = language.fit_reward_model(model, preferences, key, progress=True)
    print(f"The reward model's held-out accuracy is {metrics['held_out_accuracy']:.0%}.")

    config = language.Config(
        prompts=folder / "prompts.jsonl",
        response_length=12,
        total_episodes=384,
        kl_coef=0.3,
        missing_eos_penalty=1.0,
    )
    show("After PPO", language.tune(config, model, reward, folder / "ppo"))


if __name__ == "__main__":
    main(*sys.argv[1:2])
