"""Write `docs/api.md` from the public names' docstrings: `python -m tools.reference`."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

import purejaxppo
import purejaxppo.language
import purejaxppo.rewards
import purejaxppo.runs

PAGE = Path(__file__).parent.parent / "docs/api.md"
MARKER = "<!-- `python -m tools.reference` writes the rest of this page. -->"
SECTIONS = {
    "Training": "make_train make_trainer Trainer TrainState TrainResult EpisodeStats Policy",
    "Settings": """Config preset CNN IMPALA GRU LSTM Transformer PastSelves AdaptiveKL NStep
        PPOPenalty TRPO A3C REINFORCE QLearning""",
    "The maths": "gae clipped_objective Steps",
    "Extensions": "Update Minibatch Symmetry Distill",
    "Files": "save_checkpoint load_checkpoint load_policy",
    "Many agents": "make_sharded_trainer ShardedTrainer make_pbt PBTResult Range Scale",
    "Runs and sweeps": """runs.train runs.resume runs.save runs.load runs.dataframe
        runs.read_metrics runs.evaluate runs.diagnose runs.Finding runs.report runs.export
        runs.render runs.record runs.sweep runs.SweepResult runs.Trial""",
    "Comparisons": "runs.plot runs.compare runs.Comparison runs.match runs.Match",
    "Learned rewards": """rewards.Trajectories rewards.Preferences rewards.record
        rewards.load_demonstrations rewards.load_preferences rewards.simulate_preferences
        rewards.clone rewards.fit_reward_model rewards.RewardModel rewards.load_reward_model
        rewards.KLPenalty rewards.GAIL rewards.AIRL rewards.imitate rewards.learned_reward""",
    "Language models": """language.load language.Model language.Config language.make_train
        language.tune language.load_classifier language.text_reward language.token_reward
        language.Episodes language.finetune language.fit_reward_model
        language.LanguageRewardModel language.load_reward_model""",
}
BUILT_BY_USERS = ("Config", "rewards.Trajectories", "rewards.Preferences")
# Other packages call these methods, but users don't.
INTERNAL = {"traits", "ignored_fields", "effective", "effective_minibatches", "gradient_steps"}
INTERNAL |= {"make_stage", "content_digest", "convolutions"}


def page() -> str:
    """Return the page's own introduction, followed by every section."""
    blocks = [PAGE.read_text().partition(MARKER)[0] + MARKER]
    blocks.append("\n".join(index_line(title, names) for title, names in SECTIONS.items()))
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names.split():
            blocks += entry(name, attrgetter(name)(purejaxppo))
    return re.sub(r"`docs/([\w-]+\.md)`", r"[\1](\1)", "\n\n".join(blocks)) + "\n"


def index_line(title: str, names: str) -> str:
    links = (f"[{name}](#{name.lower().replace('.', '')})" for name in names.split())
    return f"- **{title}:** {', '.join(links)}"


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    text = inspect.getdoc(value) or ""
    if inspect.isfunction(value) or "Args:" in text or name in BUILT_BY_USERS:
        yield signature(name, value)
    yield from markdown(text)
    if not inspect.isclass(value):
        return
    fields = {x.name for x in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else ()
    members = {
        key: member
        for key, member in vars(value).items()
        if key == "__call__" or not (key.startswith("_") or key in INTERNAL or key in fields)
    }
    attributes = [
        f"- `{key}`: {' '.join(member.__doc__.split())}"
        for key, member in members.items()
        if isinstance(member, property | cached_property) and member.__doc__
    ]
    if attributes:
        yield "**Attributes:**"
        yield "\n".join(attributes)
    for key, member in members.items():
        is_ours = inspect.isfunction(member) and member.__module__.startswith("purejaxppo")
        if is_ours and member.__doc__:
            yield f"#### `{name}.{key}`"
            yield signature(key, member)
            yield from markdown(inspect.getdoc(member) or "")


def signature(name: str, value: Any) -> str:
    """Show the call without its annotations, which the docstring gives in words."""
    parameters = [
        x.replace(annotation=x.empty)
        for x in inspect.signature(value).parameters.values()
        if x.name != "self"
    ]
    call = textwrap.fill(f"{name}{inspect.Signature(parameters)}", 100, subsequent_indent="    ")
    return f"```py\n{call}\n```"


def markdown(docstring: str) -> Iterator[str]:
    """Turn a Google-style docstring into blocks of Markdown."""
    prose, *sections = re.split(r"\n\n(\w+):\n", docstring)
    yield prose
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented)
        if title == "Examples":
            yield f"```pycon\n{body}\n```"
        elif title in ("Args", "Attributes"):
            items = (" ".join(x.split()).partition(": ") for x in re.split(r"\n(?=\S)", body))
            yield "\n".join(f"- `{key}`: {meaning}" for key, _, meaning in items)
        else:
            yield f"**{title}:** {' '.join(body.split())}"


if __name__ == "__main__":
    PAGE.write_text(page())
