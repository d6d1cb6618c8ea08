"""A function for each command: it calls `purejaxppo.runs`, and prints the result."""

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import purejaxppo.runs
from purejaxppo.cli.settings import resolve
from purejaxppo.config import Config
from purejaxppo.config.records import is_factory, to_record


def train(
    named_env: str | None = None,
    config: Path | None = None,
    out: Path | None = None,
    dry_run: bool = False,
    **flags: Any,
) -> None:
    if named_env is not None and flags.setdefault("env", named_env) != named_env:
        raise ValueError(f"The environment is given twice: {named_env} and --env {flags['env']}.")
    try:
        resolved, options = resolve(flags, config)
        own = _prepare(resolved.env, cache=not dry_run)
        if dry_run:
            _print_config(resolved, options.get("seeds", 1))
            return
        run = purejaxppo.runs.train(resolved, out, progress=True, **options)
    except ValueError as error:
        if config is None:
            raise
        raise ValueError(f"With {config}: {error}") from error
    _conclude(run, own)


def resume(run: Path, env: str | None = None) -> None:
    own = _prepare(env)
    _conclude(purejaxppo.runs.resume(run, config=own, progress=True), own)


def evaluate(run: Path, env: str | None = None, episodes: int = 128, greedy: bool = True) -> None:
    from purejaxppo.cli.tables import print_returns

    print_returns(run, _prepare(env), episodes, greedy)


def render(env: str | None = None, **arguments: Any) -> None:
    print(purejaxppo.runs.render(config=_prepare(env), **arguments))


def diagnose(run: Path) -> None:
    from purejaxppo.runs.diagnosis import find_faults, summary
    from purejaxppo.runs.folder import open_run

    folder = open_run(run)
    metrics = folder.metrics()
    print(*summary(find_faults(metrics, folder.facts), metrics["update"].shape[1]), sep="\n")


def report(**arguments: Any) -> None:
    print(purejaxppo.runs.report(**arguments))


def export(env: str | None = None, **arguments: Any) -> None:
    print(purejaxppo.runs.export(config=_prepare(env), **arguments))


def info() -> None:
    from purejaxppo.cli.information import print_information

    print_information()


def _conclude(run: Path, own: dict[str, str]) -> None:
    from purejaxppo.cli.tables import print_returns

    print(f"The run is in {run}")
    print_returns(run, own, episodes=128, greedy=True)
    diagnose(run)


def _print_config(config: Config, seeds: int) -> None:
    from purejaxppo.runs.agents import with_canonical_name
    from purejaxppo.runs.memory import check_memory
    from purejaxppo.train import make_trainer

    with redirect_stdout(sys.stderr):  # a user's own code may print
        config = with_canonical_name(config)
        check_memory(make_trainer(config.replace(kernel="xla")), seeds)  # so no kernel is built
    print(json.dumps(to_record(config), indent=2))


def _prepare(env: str | None, cache: bool = True) -> dict[str, str]:
    """Get ready to compile, and return what the user named as a `config=` argument."""
    from purejaxppo.cli.compile_cache import use_compile_cache

    if cache:
        use_compile_cache()
    if is_factory(env) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return {} if env is None else {"env": env}
