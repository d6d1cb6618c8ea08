"""A function for each command: it calls `purejaxppo.runs`, and prints the result."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import purejaxppo.runs
from purejaxppo.cli.settings import (
    Request,
    build_extensions,
    device_options,
    look_in_working_folder,
    resolve,
    resolve_sweep,
)
from purejaxppo.cli.spelling import flat, from_flag, nested_settings
from purejaxppo.config import Config, as_config, checks
from purejaxppo.config.records import is_factory
from purejaxppo.config.text import from_text, parse_word
from purejaxppo.util.errors import blamed_on

if TYPE_CHECKING:
    from purejaxppo.runs import SweepResult

_CLUSTER_FLAGS = ("distributed", "coordinator", "num_processes", "process_id")


def train(
    config: Path | None = None, out: Path | None = None, dry_run: bool = False, **flags: Any
) -> None:
    cluster = _take_cluster_flags(flags)
    with blamed_on(config and f"With {config}"):
        request, options = resolve(_with_env(**flags), config)
        if (source := options.get("init_from")) and not source.is_file():
            request = request.like_run(source)
        custom = _prepare(request.settings["env"], cache=not (dry_run or cluster))
        _find_devices({} if dry_run else cluster, options)
        with _with_preset(request) as whole:
            if dry_run:
                from purejaxppo.cli.describing import print_config

                print_config(whole, options)
                return
            run = purejaxppo.runs.train(whole, out, progress=True, **options)
    _conclude(run, custom)


def sweep(
    config: Path | None = None, out: Path | None = None, dry_run: bool = False, **flags: Any
) -> None:
    cluster = _take_cluster_flags(flags)
    with blamed_on(config and f"With {config}"):
        request, options = resolve_sweep(_with_env(**flags), config)
        _prepare(request.settings["env"], cache=not (dry_run or cluster))
        _find_devices({} if dry_run else cluster, options)
        with _with_preset(request, is_varied=True) as whole:
            options["space"] = request.declared_space(options["space"])
            if dry_run:
                from purejaxppo.cli.describing import print_plan

                print_plan(whole, options)
                return
            result = purejaxppo.runs.sweep(whole, out=out, progress=True, **options)
    _conclude_sweep(result)


def resume(
    run: Path,
    env: str | None = None,
    extensions: list[str] | None = None,
    total_timesteps: str | None = None,
    **flags: Any,
) -> None:
    from purejaxppo.runs.store.folder import SWEEP

    cluster = _take_cluster_flags(flags)
    options, custom = device_options(flags), _prepare(env, cache=not cluster)
    if total_timesteps is not None:
        options["total_timesteps"] = checks.count("--total-timesteps", parse_word(total_timesteps))
    if cluster:
        _find_devices(cluster, options)
    given = custom | _named_again(run, extensions)
    if (run / SWEEP).exists() and total_timesteps is None:
        from purejaxppo.runs.sweeps.sweeping import resume_sweep

        _conclude_sweep(resume_sweep(run, given, progress=True, **options))
    else:
        _conclude(purejaxppo.runs.resume(run, config=given, progress=True, **options), custom)


def evaluate(
    run: Path,
    env: str | None = None,
    episodes: int = 128,
    greedy: bool = True,
    best: bool = False,
    **flags: Any,
) -> None:
    from purejaxppo.cli.tables import print_returns

    changes = nested_settings(flat({name: from_flag(name, text) for name, text in flags.items()}))
    print_returns(run, _prepare(env), episodes, greedy, best=best, env_params=changes["env_params"])


def render(env: str | None = None, **arguments: Any) -> None:
    print(purejaxppo.runs.render(config=_prepare(env), **arguments))


def record(env: str | None = None, **arguments: Any) -> None:
    print(purejaxppo.runs.record(config=_prepare(env), **arguments))


def diagnose(run: Path) -> None:
    from purejaxppo.runs.analysis.diagnosis import verdict
    from purejaxppo.runs.store.folder import open_run

    folder = open_run(run)
    print(*verdict(folder, folder.metrics()), sep="\n")


def report(**arguments: Any) -> None:
    print(purejaxppo.runs.report(**arguments))


def export(env: str | None = None, **arguments: Any) -> None:
    print(purejaxppo.runs.export(config=_prepare(env), **arguments))


def info(config: Path | None = None, **flags: Any) -> None:
    from purejaxppo.cli.describing import print_information

    flags = _with_env(**flags)
    with blamed_on(config and f"With {config}"):
        plain = {} if config or "env" in flags else {"env": "CartPole-v1", "preset": False}
        request, _ = resolve(flags | plain, config)
        _prepare(request.settings["env"], cache=False)
        with _with_preset(request) as whole:
            print_information(whole)


def _named_again(run: Path, extensions: list[str] | None) -> dict[str, Any]:
    """Build the extensions, with the settings that the run or the sweep recorded for them."""
    if not extensions:
        return {}
    from purejaxppo.runs.store.folder import SWEEP, open_run
    from purejaxppo.runs.sweeps.plan import read_metadata

    record = read_metadata(run)["config"] if (run / SWEEP).exists() else open_run(run).record
    settings = {name: value for name, value in record.items() if name.startswith("extensions.")}
    names = from_text("extensions", from_flag("extensions", extensions))
    return settings | {"extensions": build_extensions(names)}


def _with_env(named_env: str | None = None, **flags: Any) -> dict[str, Any]:
    if named_env is not None and flags.setdefault("env", named_env) != named_env:
        raise ValueError(f"The environment is given twice: {named_env} and --env {flags['env']}.")
    return flags


def _take_cluster_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags.pop(name) for name in _CLUSTER_FLAGS if name in flags}


def _find_devices(cluster: dict[str, Any], options: dict[str, Any]) -> None:
    """Call this before anything starts JAX, as building an environment does."""
    from purejaxppo.cli.startup import join
    from purejaxppo.scaling.devices import split_cpu

    if cluster:
        join(options.get("devices"), **cluster)
    else:
        split_cpu(options.get("devices") or options.get("devices_per_agent", 1))


@contextmanager
def _with_preset(request: Request, is_varied: bool = False) -> Iterator[Config]:
    from purejaxppo.presets import find_preset
    from purejaxppo.scaling.hosts import is_leader

    with redirect_stdout(sys.stderr):  # a user's own code may print
        settings = request.declared_settings
        found = find_preset(settings) if request.wants_preset else None
    if found is None:
        yield request.config()
        return
    env, algorithm = found.settings["env"], found.settings["algorithm"]
    given = {name for name, value in request.settings.items() if value is not None}
    try:
        config = as_config(found.settings)
    except ValueError as error:
        raise ValueError(f"{error} What you didn't set is from the preset for {env}.") from error
    if found.shrunk and is_leader():
        sizes = ", ".join(f"{name}={getattr(config, name)}" for name in found.shrunk)
        print(f"The preset's batch is longer than this run, so it has {sizes}.", file=sys.stderr)
    notice = {
        "untuned": f"has no preset for {algorithm}, so it gets untuned settings for {found.spaces}",
        "translated": "gets its suite's own settings, which are sized for a GPU",
        "borrowed": "gets settings that were tuned on another task of its suite",
    }.get(found.source)
    if notice and is_leader():
        print(f"{env} {notice}.", file=sys.stderr)
    yield config
    # The rest of a preset may no longer suit. This goes with the results, and not with an error.
    if found.source == "tuned" and (is_varied or given - {"env", "algorithm"}) and is_leader():
        print(
            f"What you didn't set is from the preset tuned for plain {env}: --dry-run shows it, "
            "and --no-preset leaves it out.",
            file=sys.stderr,
        )


def _conclude(run: Path, custom: dict[str, str]) -> None:
    from purejaxppo.cli.tables import print_returns
    from purejaxppo.scaling.hosts import on_leader

    def conclude() -> None:
        print(f"The run is in {run}")
        print_returns(run, custom, episodes=128, greedy=True)
        diagnose(run)

    on_leader(conclude)


def _conclude_sweep(result: "SweepResult") -> None:
    from purejaxppo.cli.tables import print_ranking
    from purejaxppo.scaling.hosts import on_leader

    on_leader(lambda: print_ranking(result))


def _prepare(env: str | None, cache: bool = True) -> dict[str, str]:
    """Get ready to compile, and return what the user named as a `config=` argument.

    Several hosts get no `cache`: only the first would write one, and GPUs tune their kernels
    together, so those that compile would wait for ever for the one that doesn't.
    """
    from purejaxppo.cli.startup import use_compile_cache

    if cache:
        use_compile_cache()
    if is_factory(env):
        look_in_working_folder()
    return {} if env is None else {"env": env}
