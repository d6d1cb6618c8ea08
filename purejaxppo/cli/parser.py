"""The commands and their flags.

The flags for settings are built from the fields of `Config`. Their values stay text here, and a
flag that is not given is left out of the result, so that a config file or a preset can set it.
"""

import argparse
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from purejaxppo.cli.spelling import flag_of
from purejaxppo.config.hints import hint
from purejaxppo.config.mapping import ENV_TABLES, SETTINGS
from purejaxppo.config.text import parse_word
from purejaxppo.language.config import SETTINGS as LANGUAGE_SETTINGS

_SWITCHES = [name for name, field in SETTINGS.items() if field.metadata["form"].nargs == "?"]
# Any name may follow these in a flag, as in `--env-params.gravity`.
_WITH_ENTRIES = (*ENV_TABLES, "schedules", "extensions", "randomize")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See {self.prog} --help.")


def parse(args: Sequence[str]) -> dict[str, Any]:
    """Return the name of the `command`, and the arguments of its function in `commands.py`."""
    words = [_with_hyphens(word) for word in args]
    parser, commands = _make_parser()
    for name in ("train", "sweep", "info"):
        _add_entry_flags(commands[name], words, _WITH_ENTRIES)
    _add_entry_flags(commands["evaluate"], words, ["env_params"])

    namespace, unknown = parser.parse_known_args(words)
    if unknown_flags := _flags_in(unknown):
        known = re.findall(r"--([\w.-]+)", commands[namespace.command].format_usage())
        raise ValueError(" ".join(_unknown_flag(flag, known) for flag in unknown_flags))
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return _with_env(vars(namespace), words)


def _make_parser() -> tuple[argparse.ArgumentParser, dict[str, Any]]:
    """Return the parser, and the parser of each command by name."""
    parser = _Parser(prog="purejaxppo", description="PPO that never leaves the device.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, on_a_run: bool = True) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if on_a_run:
            subparser.add_argument("run", type=Path, metavar="DIR", help="a run's folder")
        return subparser

    train = command("train", "Train agents side by side, in a new run folder.", on_a_run=False)
    _add_training_flags(train, "agents to train (1)", "runs")
    train.add_argument("--tensorboard", action="store_true", help="also log for TensorBoard")
    train.add_argument("--wandb", action="store_true", help="also log to Weights & Biases")
    source = "start from a run's policies, with its network, or from a policy's .npz"
    train.add_argument("--init-from", metavar="DIR", help=source)

    sweep = command("sweep", "Rank settings by a grid or a random search.", on_a_run=False)
    _add_training_flags(sweep, "agents for each setting (4)", "sweeps")
    _add_search_flags(sweep)

    _add_tuning_flags(command("tune", "Tune a language model with PPO.", on_a_run=False))

    resume = command("resume", "Continue a run or a sweep from where it stopped.")
    resume.add_argument("--total-timesteps", metavar="N", help="a larger budget for the whole run")
    again = "the run's extensions, which are imported only if you name them again"
    resume.add_argument("--extensions", nargs="+", metavar="MODULE:FACTORY", help=again)
    again = "the reward function of a run of tune, which is imported only if you name it again"
    resume.add_argument("--reward", metavar="MODULE:FUNCTION", help=again)

    summary = "Show the devices, the versions, and which path trains a config."
    info = command("info", summary, on_a_run=False)
    info.add_argument("named_env", nargs="?", metavar="ENV", help="as for train (CartPole-v1)")
    info.add_argument("--config", type=Path, metavar="FILE", help="as for train")

    evaluate = command("evaluate", "Play whole episodes with each seed's agent.")
    evaluate.add_argument("--episodes", type=int, metavar="N", help="for each seed (128)")
    overrides = "parameters to override; or one at a time, as in --env-params.gravity 3.7"
    evaluate.add_argument("--env-params", metavar="JSON", help=overrides)

    match = command("match", "Play runs against each other, from both seats.", on_a_run=False)
    match.add_argument("runs", type=Path, nargs="+", metavar="DIR", help="two or more run folders")
    match.add_argument("--labels", nargs="+", metavar="NAME", help="one for each run")
    games = "for each pair of seeds (512)"
    match.add_argument("--episodes", dest="num_episodes", type=int, metavar="N", help=games)
    match.add_argument("--greedy", action="store_true", help="the likeliest actions, not sampled")

    render = command("render", "Draw an episode as a GIF.")
    render.add_argument("--max-steps", type=int, metavar="N", help="where to cut it off (500)")

    record = command("record", "Write an agent's episodes as demonstrations.")
    record.add_argument("--episodes", dest="num_episodes", type=int, metavar="N", help="(10)")
    record.add_argument("--max-steps", type=int, metavar="N", help="per episode (the time limit)")

    command("diagnose", "Say what is wrong with each seed, and what to change.")

    report = command("report", "Draw and compare runs, as PNG, PDF, SVG and HTML.", on_a_run=False)
    report.add_argument(
        "runs", type=Path, nargs="+", metavar="DIR", help="runs, or folders of runs"
    )
    report.add_argument("--out", type=Path, metavar="DIR", help="(DIR/report, or ./report)")
    report.add_argument("--labels", nargs="+", metavar="NAME", help="the method of each DIR")
    report.add_argument("--tasks", nargs="+", metavar="NAME", help="of each DIR (its environment)")
    report.add_argument("--baseline", metavar="NAME", help="the label to beat (the first)")
    scores = "JSON, TOML or YAML with each task's [low, high] scores (those of these runs)"
    report.add_argument("--bounds", type=Path, metavar="FILE", help=scores)
    report.add_argument("--metric", metavar="NAME", help="what to compare (episode_return)")
    report.add_argument("--size", type=float, nargs=2, metavar=("W", "H"), help="in inches")

    export = command("export", "Write a policy to a file.")
    export.add_argument("--format", choices=("stablehlo", "onnx", "npz"), help="(stablehlo)")

    for subparser in (train, sweep, resume):
        _add_device_flags(subparser)
    for subparser in (train, sweep, info):
        _add_setting_flags(subparser)
    for subparser in (resume, evaluate, match, render, record, export):
        again = "the run's custom environment, which is imported only if you name it again"
        subparser.add_argument("--env", metavar="MODULE:FACTORY", help=again)
    for subparser in (evaluate, render, record, sweep):
        ways = subparser.add_mutually_exclusive_group()
        ways.add_argument("--greedy", action="store_true", help="the likeliest actions (default)")
        ways.add_argument("--sampled", dest="greedy", action="store_false", help="as in training")
    for subparser in (evaluate, match, render, record, export):
        subparser.add_argument("--best", action="store_true", help="the best evaluated policy")
    for subparser in (render, record, export):
        subparser.add_argument("--seed-index", type=int, metavar="I", help="which seed's agent (0)")
        subparser.add_argument("--out", type=Path, metavar="FILE", help="(inside the run's folder)")
    return parser, subparsers.choices


def _add_setting_flags(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each field of `Config`, and for each setting of a built-in part."""
    group = parser.add_argument_group(
        "config fields",
        "docs/config.md explains each. The environment's preset overrides the defaults shown "
        "here, and --dry-run prints the result. A switch takes true or false, or stands alone, or "
        "starts with --no-. Set one of an environment's parameters as --env-params.gravity 3.7, "
        "a range for one as --randomize.gravity 5:15, and a schedule as --schedules.ent-coef "
        "linear.",
    )
    # A reward stage is an object, which only Python can give.
    _add_field_flags(group, {name: x for name, x in SETTINGS.items() if name != "reward"})


def _add_field_flags(group: Any, fields: Mapping[str, dataclasses.Field[Any]]) -> None:
    for name, field in fields.items():
        form, flag = field.metadata["form"], flag_of(name)
        described = f"{field.metadata['help']} {_shown_default(field.default)}".replace("%", "%%")
        group.add_argument(
            flag,
            dest=name,
            nargs=form.nargs,
            const="true" if form.nargs == "?" else None,
            metavar=form.metavar,
            help=described.strip(),
        )
        if form.nargs == "?":
            off = flag_of(f"no_{name}")
            group.add_argument(
                off, dest=name, action="store_const", const="false", help=argparse.SUPPRESS
            )


def _shown_default(default: Any) -> str:
    if default in (dataclasses.MISSING, ()):
        return ""
    values = default if isinstance(default, tuple) else [default]
    return f"({' '.join(map(str, values)).lower()})"


def _add_entry_flags(
    parser: argparse.ArgumentParser, words: Sequence[str], fields: Sequence[str]
) -> None:
    """Add the flags among `words` that set an entry of one of `fields`, whatever its name."""
    for flag in set(_flags_in(words)):
        name = flag[2:].replace("-", "_")
        if "." in name and name.partition(".")[0] in fields and name not in SETTINGS:
            parser.add_argument(flag, dest=name, help=argparse.SUPPRESS)


def _add_training_flags(parser: argparse.ArgumentParser, seeds: str, parent: str) -> None:
    add = parser.add_argument
    env = "such as CartPole-v1 or brax/ant, or module:factory for your own"
    add("named_env", nargs="?", metavar="ENV", help=env)
    add("--seeds", metavar="N", help=f"how many {seeds}")
    add("--seed", metavar="S", help="the seed that all their random keys derive from (0)")
    add("--out", type=Path, metavar="DIR", help=f"the folder (a new one under {parent}/)")
    add("--config", type=Path, metavar="FILE", help="settings in JSON, TOML or YAML; flags win")
    plain = "start from Config's defaults, not the environment's preset"
    add("--no-preset", dest="preset", action="store_false", help=plain)
    add("--dry-run", action="store_true", help="check the settings, print them as JSON, and stop")
    add("--checkpoint-seconds", metavar="T", help="between checkpoints; 0 for every 5%% (60)")


def _add_tuning_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on the Hugging Face hub")
    prompts = "a .txt file with one on each line, or a .jsonl file"
    add("--prompts", type=Path, required=True, metavar="FILE", help=prompts)
    reward = "a classifier, a saved reward model, or module:function for a function of text"
    add("--reward", required=True, metavar="NAME", help=reward)
    add("--label", metavar="NAME", help="the classifier's class to reward")
    add("--out", type=Path, metavar="DIR", help="the folder (a new one under runs/)")
    add("--seed", metavar="S", help="the seed of the run's random key (0)")
    add("--config", type=Path, metavar="FILE", help="settings in JSON, TOML or YAML; flags win")
    add("--dtype", choices=("float32", "bfloat16"), help="of the frozen weights (float32)")
    add("--devices", metavar="N", help="split the model and the batch between N devices")
    add("--ignore", nargs="+", metavar="KEY", help="unknown keys of config.json that do nothing")
    add("--checkpoint-seconds", metavar="T", help="between checkpoints (60)")
    group = parser.add_argument_group("settings", "docs/language.md explains each.")
    _add_field_flags(group, LANGUAGE_SETTINGS)


def _add_search_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the search").add_argument
    add(
        "--vary",
        action="append",
        metavar="NAME=VALUES",
        help="a list, as in num_steps=32,128 or env_params.g=5,10 or hidden_sizes=[64],[64,64]; or "
        "a range, as in gamma=0.9:0.99 or learning_rate=log:1e-4:1e-2. Repeat it for each name.",
    )
    add("--trials", metavar="N", help="try N random settings (the whole grid)")
    add("--fresh-seeds", metavar="N", help="new seeds for scoring the best setting again (16)")
    add("--episodes", dest="num_episodes", metavar="N", help="in each agent's score (128)")
    add("--max-parallel", metavar="N", help="the most agents at once (what fits; on a CPU, 128)")


def _add_device_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("devices and hosts", "See docs/devices.md.").add_argument
    add("--devices", metavar="N", help="spread the agents over N devices; a CPU is split into N")
    add("--devices-per-agent", metavar="M", help="shard each agent's environments over M devices")
    add("--distributed", action="store_true", help="join a SLURM, Open MPI or TPU pod job")
    add("--coordinator", metavar="HOST:PORT", help="to join a job by hand: where process 0 listens")
    add("--num-processes", type=int, metavar="P", help="how many processes that job has")
    add("--process-id", type=int, metavar="I", help="which of them this is, from 0")


def _with_env(arguments: dict[str, Any], words: Sequence[str]) -> dict[str, Any]:
    """Move the positional ENV to `env`, where `--env` puts it."""
    named = arguments.pop("named_env", None)
    # In `train --normalize-obs Pendulum-v1`, argparse takes ENV for the switch's optional value.
    for switch in _SWITCHES:
        word = arguments.get(switch, "true")
        is_a_name = isinstance(parse_word(word), str) and not word.startswith("{")
        if named is None and is_a_name and word in words:
            named, arguments[switch] = word, "true"
    if named is not None and arguments.setdefault("env", named) != named:
        raise ValueError(f"The environment is given twice: {named} and --env {arguments['env']}.")
    return arguments


def _unknown_flag(flag: str, known: Sequence[str]) -> str:
    advice = hint(flag[2:], [name.replace("-", "_") for name in known])
    advice = re.sub(r"mean '(.*)'", lambda match: f"mean {flag_of(match[1])!r}", advice)
    return f"Unknown flag {flag!r}.{advice}"


def _with_hyphens(word: str) -> str:
    """Accept `--num_envs` for `--num-envs`."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _flags_in(words: Sequence[str]) -> list[str]:
    return [word.partition("=")[0] for word in words if word.startswith("--")]
