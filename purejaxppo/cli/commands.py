"""A function for each command. Each calls `purejaxppo.runs`, and prints the result.

Whatever needs JAX is imported inside the functions, so that `--help` and a mistake in a flag don't
wait for it.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import purejaxppo.runs
from purejaxppo.cli import tuning
from purejaxppo.cli.factories import build_extensions, look_in_working_folder, with_declared_kwargs
from purejaxppo.cli.files import read_file
from purejaxppo.cli.settings import configured, sweep_request, train_request, with_policy_of
from purejaxppo.cli.spelling import OPTIONS, flag_of, from_flags
from purejaxppo.config import checks
from purejaxppo.config.mapping import entries_of
from purejaxppo.config.records import is_factory
from purejaxppo.runs.store.folder import SWEEP, open_run
from purejaxppo.util.errors import blamed_on

if TYPE_CHECKING:
    from purejaxppo.runs import SweepResult

_CLUSTER_FLAGS = ("distributed", "coordinator", "num_processes", "process_id")


def train(
    config: Path | None = None, out: Path | None = None, dry_run: bool = False, **flags: Any
) -> None:
    cluster = _pop_cluster_flags(flags)
    with blamed_on(config and f"With {config}"):
        request = train_request(flags, config)
        if (source := request.options.get("init_from")) and not source.is_file():
            request.settings = with_policy_of(source, request.settings)
        given = _prepare(request.settings["env"], cache=not (dry_run or cluster))
        _find_devices({} if dry_run else cluster, request.options)
        with configured(request) as resolved:
            if dry_run:
                from purejaxppo.cli.describing import print_config

                print_config(resolved, request.options)
                return
            run = purejaxppo.runs.train(resolved, out, progress=True, **request.options)
    _conclude(run, given)


def sweep(
    config: Path | None = None, out: Path | None = None, dry_run: bool = False, **flags: Any
) -> None:
    cluster = _pop_cluster_flags(flags)
    with blamed_on(config and f"With {config}"):
        request = sweep_request(flags, config)
        env, options = request.settings["env"], request.options
        _prepare(env, cache=not (dry_run or cluster))
        _find_devices({} if dry_run else cluster, options)
        with configured(request) as resolved:
            options["space"] = with_declared_kwargs(env, options["space"])
            if dry_run:
                from purejaxppo.cli.describing import print_plan

                print_plan(resolved, options)
                return
            result = purejaxppo.runs.sweep(resolved, out=out, progress=True, **options)
    _conclude_sweep(result)


def tune(**arguments: Any) -> None:
    tuning.tune(**arguments)


def resume(
    run: Path, env: str | None = None, extensions: list[str] | None = None, **flags: Any
) -> None:
    if tuning.is_tuning_run(run):
        tuning.resume(run, env=env, extensions=extensions, **flags)
        return
    if "reward" in flags:
        raise ValueError(f"--reward is for a run of tune, and {run} is none.")
    cluster = _pop_cluster_flags(flags)
    known = OPTIONS | {"total_timesteps": checks.timesteps}
    options = {name: known[name](flag_of(name), x) for name, x in from_flags(flags).items()}
    named_env = _prepare(env, cache=not cluster)
    if cluster:
        _find_devices(cluster, options)
    given = named_env | _extensions_named_again(run, extensions)
    if (run / SWEEP).exists() and "total_timesteps" not in options:
        from purejaxppo.runs.sweeps.sweeping import resume_sweep

        _conclude_sweep(resume_sweep(run, given, progress=True, **options))
    else:
        _conclude(purejaxppo.runs.resume(run, config=given, progress=True, **options), named_env)


def evaluate(
    run: Path,
    env: str | None = None,
    episodes: int = 128,
    greedy: bool = True,
    best: bool = False,
    **flags: Any,
) -> None:
    from purejaxppo.cli.tables import print_returns

    settings = from_flags(flags)
    checks.optional(checks.keywords)("env_params", settings.get("env_params"))
    env_params = entries_of(settings, "env_params") or None
    print_returns(run, _prepare(env), episodes, greedy, best=best, env_params=env_params)


def match(env: str | None = None, **arguments: Any) -> None:
    from purejaxppo.cli.tables import print_matches

    print_matches(purejaxppo.runs.match(config=_prepare(env), **arguments))


def render(env: str | None = None, **arguments: Any) -> None:
    print(purejaxppo.runs.render(config=_prepare(env), **arguments))


def record(env: str | None = None, **arguments: Any) -> None:
    print(purejaxppo.runs.record(config=_prepare(env), **arguments))


def diagnose(run: Path) -> None:
    from purejaxppo.runs.analysis.diagnosis import verdict

    folder = open_run(run)
    print(*verdict(folder, folder.metrics()), sep="\n")


def report(bounds: Path | None = None, **arguments: Any) -> None:
    if any(map(tuning.is_tuning_run, arguments["runs"])):
        tuning.report(bounds=bounds, **arguments)
        return
    with blamed_on(bounds and f"With {bounds}"):
        scores = read_file(bounds) if bounds else None
    print(purejaxppo.runs.report(bounds=scores, **arguments))


def export(env: str | None = None, **arguments: Any) -> None:
    print(purejaxppo.runs.export(config=_prepare(env), **arguments))


def info(config: Path | None = None, **flags: Any) -> None:
    from purejaxppo.cli.describing import print_information

    if not config and "env" not in flags:
        flags |= {"env": "CartPole-v1", "preset": False}
    with blamed_on(config and f"With {config}"):
        request = train_request(flags, config)
        _prepare(request.settings["env"], cache=False)
        with configured(request) as resolved:
            print_information(resolved)


def _extensions_named_again(run: Path, extensions: list[str] | None) -> dict[str, Any]:
    """Return the built extensions, and the settings that the run or sweep recorded for them."""
    if not extensions:
        return {}
    from purejaxppo.runs.sweeps.plan import read_metadata

    record = read_metadata(run)["config"] if (run / SWEEP).exists() else open_run(run).record
    settings = {name: value for name, value in record.items() if name.startswith("extensions.")}
    names = from_flags({"extensions": extensions})["extensions"]
    return settings | {"extensions": build_extensions(names)}


def _pop_cluster_flags(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags.pop(name) for name in _CLUSTER_FLAGS if name in flags}


def _find_devices(cluster: dict[str, Any], options: dict[str, Any]) -> None:
    """Join the cluster or split the CPU. This must come before anything starts JAX."""
    from purejaxppo.cli.startup import join
    from purejaxppo.scaling.devices import split_cpu

    if cluster:
        join(options.get("devices"), **cluster)
    else:
        split_cpu(options.get("devices") or options.get("devices_per_agent", 1))


def _conclude(run: Path, given: dict[str, str]) -> None:
    """Print where the run is, each seed's return, and the diagnosis."""
    from purejaxppo.cli.tables import print_returns
    from purejaxppo.scaling.hosts import on_leader

    def conclude() -> None:
        print(f"The run is in {run}")
        print_returns(run, given, episodes=128, greedy=True)
        diagnose(run)

    on_leader(conclude)


def _conclude_sweep(result: "SweepResult") -> None:
    from purejaxppo.cli.tables import print_ranking
    from purejaxppo.scaling.hosts import on_leader

    on_leader(lambda: print_ranking(result))


def _prepare(env: str | None, cache: bool = True) -> dict[str, str]:
    """Set up the compile cache and the import path, and return `env` as a `config=` argument.

    A job on several hosts must not use the `cache`. Only the first host would write it, and GPUs
    autotune their kernels together, so hosts that compile would wait for ever for one that doesn't.
    """
    from purejaxppo.cli.startup import use_compile_cache

    if cache:
        use_compile_cache()
    if is_factory(env):
        look_in_working_folder()
    return {} if env is None else {"env": env}
