"""The commands and their flags. A flag that is not given is left out, so that a file can set it."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from purejaxppo.cli.spelling import MAPPINGS, WITH_ENTRIES
from purejaxppo.config.fields import FIELDS
from purejaxppo.config.hints import hint
from purejaxppo.config.mapping import SETTINGS
from purejaxppo.config.text import NAME_FIELDS, SIZE_FIELDS, SWITCH_WORDS

_SWITCHES = [name for name, field in FIELDS.items() if isinstance(field.default, bool)]
_SWITCHES.append("randomize")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See {self.prog} --help.")


def parse(args: Sequence[str]) -> dict[str, Any]:
    """Return the `command`, and the arguments of its function in `commands`."""
    parser = _Parser(prog="purejaxppo", description="PPO that never leaves the device.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, on_a_run: bool = True) -> argparse.ArgumentParser:
        subparser: argparse.ArgumentParser = subparsers.add_parser(
            name, help=summary, description=summary
        )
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
    resume = command("resume", "Go on with a run or a sweep from where it stopped.")
    resume.add_argument("--total-timesteps", metavar="N", help="a larger budget for the whole run")
    resume.add_argument("--extensions", nargs="+", metavar="MODULE:FACTORY", help="the run's own")
    summary = "Show the devices, the versions, and which path trains a config."
    info = command("info", summary, on_a_run=False)
    info.add_argument("named_env", nargs="?", metavar="ENV", help="as for train (CartPole-v1)")
    info.add_argument("--config", type=Path, metavar="FILE", help="as for train")
    for subparser in (train, sweep, resume):
        _add_device_flags(subparser)
    for subparser in (train, sweep, info):
        _add_config_flags(subparser)
    evaluate = command("evaluate", "Play whole episodes with each seed's agent.")
    evaluate.add_argument("--episodes", type=int, metavar="N", help="for each seed (128)")
    other = "overrides of the run's, or one of them as in --env-params.gravity 3.7"
    evaluate.add_argument("--env-params", metavar="JSON", help=other)
    render = command("render", "Draw an episode as a GIF.")
    render.add_argument("--max-steps", type=int, metavar="N", help="where to cut it off (500)")
    record = command("record", "Write an agent's episodes as demonstrations.")
    record.add_argument("--episodes", dest="num_episodes", type=int, metavar="N", help="(10)")
    record.add_argument("--max-steps", type=int, metavar="N", help="of each (the time limit)")
    command("diagnose", "Say what is wrong with each seed, and what to change.")
    report = command("report", "Draw and compare runs, as PNG, PDF, SVG and HTML.", on_a_run=False)
    report.add_argument("runs", type=Path, nargs="+", metavar="DIR", help="run folders")
    report.add_argument(
        "--out", type=Path, metavar="DIR", help="(DIR/report; ./report for several)"
    )
    report.add_argument("--labels", nargs="+", metavar="NAME", help="one for each run")
    report.add_argument("--metric", metavar="NAME", help="what to compare (episode_return)")
    report.add_argument("--size", type=float, nargs=2, metavar=("W", "H"), help="in inches")
    export = command("export", "Write a policy to a file.")
    export.add_argument("--format", choices=("stablehlo", "onnx", "npz"), help="(stablehlo)")
    for subparser in (resume, evaluate, render, record, export):
        again = "the run's own environment, which is imported only if you name it again"
        subparser.add_argument("--env", metavar="MODULE:FACTORY", help=again)
    for subparser in (evaluate, render, record, sweep):
        ways = subparser.add_mutually_exclusive_group()
        ways.add_argument("--greedy", action="store_true", help="the likeliest actions (default)")
        ways.add_argument("--sampled", dest="greedy", action="store_false", help="as in training")
    for subparser in (evaluate, render, record, export):
        subparser.add_argument("--best", action="store_true", help="the best evaluated policy")
    for subparser in (render, record, export):
        subparser.add_argument("--seed-index", type=int, metavar="I", help="whose agent (0)")
        subparser.add_argument("--out", type=Path, metavar="FILE", help="(inside the run's folder)")

    words = _tidied(args)
    for subparser in (train, sweep, info):
        _add_entry_flags(subparser, words, WITH_ENTRIES)
    _add_entry_flags(evaluate, words, ["env_params"])
    arguments, unknown = parser.parse_known_args(words)
    if flags := _flags(unknown):
        known = _flags(list(subparsers.choices[arguments.command]._option_string_actions))
        raise ValueError(" ".join(_unknown_flag(flag, known) for flag in flags))
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return vars(arguments)


def _add_entry_flags(
    parser: argparse.ArgumentParser, words: Sequence[str], fields: Sequence[str]
) -> None:
    """Accept those among `words` that set an entry of a field, such as `--env-params.gravity`."""
    for flag in _flags(words):
        is_entry = flag.startswith(tuple(f"{_flag(name)}." for name in fields))
        if is_entry and flag not in parser._option_string_actions:
            parser.add_argument(flag, dest=flag[2:].replace("-", "_"), help=argparse.SUPPRESS)


def _add_training_flags(parser: argparse.ArgumentParser, seeds: str, parent: str) -> None:
    add = parser.add_argument
    env = "such as CartPole-v1 or brax/ant, or module:factory for your own"
    add("named_env", nargs="?", metavar="ENV", help=env)
    add("--seeds", metavar="N", help=f"how many {seeds}")
    add("--seed", metavar="S", help="the number that all their random keys derive from (0)")
    add("--out", type=Path, metavar="DIR", help=f"its folder (a new one under {parent}/)")
    add("--config", type=Path, metavar="FILE", help="settings in JSON, TOML or YAML; flags win")
    plain = "start from Config's defaults, not the environment's preset"
    add("--no-preset", dest="preset", action="store_false", help=plain)
    add("--dry-run", action="store_true", help="check it all, print it as JSON, and stop")
    add("--checkpoint-seconds", metavar="T", help="between checkpoints; 0 for every 5%% (60)")


def _add_search_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the search").add_argument
    add(
        "--vary",
        action="append",
        metavar="NAME=VALUES",
        help="a list, as in num_steps=32,128 or env_params.g=5,10 or hidden_sizes=[64],[64,64]; or "
        "a range, as in gamma=0.9:0.99 or learning_rate=log:1e-4:1e-2. Repeat it for each name.",
    )
    add("--trials", metavar="N", help="try so many random settings (the whole grid)")
    add("--fresh-seeds", metavar="N", help="on which the best is scored again (16)")
    add("--episodes", dest="num_episodes", metavar="N", help="in each agent's score (128)")
    add("--max-parallel", metavar="N", help="the most agents at once (what fits; on a CPU, 128)")


def _add_device_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("devices and hosts", "See docs/devices.md.").add_argument
    add("--devices", metavar="N", help="spread the agents over so many; a CPU is split to suit")
    add("--devices-per-agent", metavar="M", help="share out each agent's environments among M")
    add("--distributed", action="store_true", help="join a SLURM, Open MPI or TPU pod job")
    add("--coordinator", metavar="HOST:PORT", help="or join by hand: where process 0 listens,")
    add("--num-processes", type=int, metavar="P", help="how many processes there are,")
    add("--process-id", type=int, metavar="I", help="and which this is, from 0")


def _add_config_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "config fields",
        "Each is explained in docs/config.md. The environment's preset beats the defaults shown "
        "here, and --dry-run prints the outcome. A switch takes true or false, or stands alone, or "
        "starts with --no-. Set one of an environment's parameters as --env-params.gravity 3.7, "
        "a range for one as --randomize.gravity 5:15, a schedule as --schedules.ent-coef linear, "
        "and extensions as --extensions MODULE:FACTORY.",
    )
    tables = (*MAPPINGS, "schedules", "randomize")
    for name in (name for name in SETTINGS if name != "reward"):  # which only Python can give
        default = FIELDS[name].default if name in FIELDS else dataclasses.MISSING
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else str(default).lower()
        group.add_argument(
            _flag(name),
            dest=name,
            nargs="*" if name in (*SIZE_FIELDS, *NAME_FIELDS) else None,
            metavar="N" if name in SIZE_FIELDS else "JSON" if name in tables else "X",
            help="" if default in (dataclasses.MISSING, ()) else f"({shown})",
        )


def _tidied(args: Sequence[str]) -> list[str]:
    """Underscores count as hyphens, and each switch is joined to its value."""
    switches, words = [_flag(name) for name in _SWITCHES], list(args)
    for index, word in enumerate(words):
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            word = words[index] = flag.replace("_", "-") + equals + value
        if word.startswith("--no-") and (flag := word.replace("no-", "", 1)) in switches:
            words[index] = f"{flag}=false"
        elif word in switches:
            following = "".join(words[index + 1 : index + 2]).lower()
            has_value = following in (*SWITCH_WORDS, "0", "1", "none") or following.startswith("{")
            words[index] += "" if has_value else "=true"
    return words


def _unknown_flag(flag: str, known: Sequence[str]) -> str:
    advice = hint(flag[2:], [x[2:].replace("-", "_") for x in known])
    return f"Unknown flag {flag!r}." + re.sub(
        r"mean '(.*)'", lambda x: f"mean {_flag(x[1])!r}", advice
    )


def _flags(words: Sequence[str]) -> list[str]:
    return [word.partition("=")[0] for word in words if word.startswith("--")]


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
