"""`purejaxppo tune`, and `resume` and `report` on its runs."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purejaxppo import language
from purejaxppo.cli.factories import look_in_working_folder
from purejaxppo.cli.files import read_file
from purejaxppo.cli.spelling import flag_of
from purejaxppo.config import checks
from purejaxppo.config.records import is_factory
from purejaxppo.config.text import parse_word
from purejaxppo.language.config import SETTINGS, Config
from purejaxppo.language.runs import folder
from purejaxppo.runs.store.folder import new_folder
from purejaxppo.util.errors import blamed_on, summarize, unknown_name
from purejaxppo.util.storage import local_path


def is_tuning_run(path: Path) -> bool:
    return (path / folder.RECORD).exists()


def tune(
    model: str,
    prompts: Path,
    reward: str,
    label: str | None = None,
    dtype: str = "float32",
    ignore: list[str] | None = None,
    config: Path | None = None,
    out: Path | None = None,
    seed: str = "0",
    devices: str = "1",
    checkpoint_seconds: str = "60",
    **flags: Any,
) -> None:
    with blamed_on(config and f"With {config}"):
        given = (read_file(config) if config else {}) | flags
        settings = Config(prompts=prompts, **{name: _parsed(name, x) for name, x in given.items()})
    sources = {
        "model": _lasting_name(model),
        "reward": _lasting_name(reward),
        "reward_is_code": is_factory(reward) and not Path(reward).exists(),
        "label": label,
        "dtype": dtype,
        "ignore": ignore or [],
        "devices": checks.devices("--devices", parse_word(devices)),
    }
    first_seed = checks.seed("--seed", parse_word(seed))
    seconds = checks.number(0)("--checkpoint-seconds", parse_word(checkpoint_seconds))
    _finish(settings, sources, out and local_path(out), first_seed, seconds, resume=False)


def resume(run: Path, reward: str | None = None, devices: str | None = None, **others: Any) -> None:
    _refuse(others)
    record = folder.read_record(run)
    sources = record["sources"]
    if not sources:
        raise ValueError(f"{run} was started from Python. Call language.tune with resume=True.")
    # Code that a stored file names is imported only if the command names it too.
    if (reward or sources["reward_is_code"]) and reward != sources["reward"]:
        raise ValueError(f"Name the run's reward again, with --reward {sources['reward']}.")
    if devices is not None:
        sources["devices"] = checks.devices("--devices", parse_word(devices))
    config = Config(prompts=run / folder.PROMPTS, **record["settings"])
    _finish(config, sources, run, record["seed"], record["checkpoint_seconds"], resume=True)


def report(
    runs: list[Path], out: Path | None = None, labels: list[str] | None = None, **others: Any
) -> None:
    from purejaxppo.language.runs import reporting

    _refuse(others)
    print(reporting.report(runs, out, labels))


def _finish(
    config: Config,
    sources: Mapping[str, Any],
    out: Path | None,
    seed: int,
    checkpoint_seconds: float,
    resume: bool,
) -> None:
    from purejaxppo.cli.startup import use_compile_cache
    from purejaxppo.language.runs.tuning import TuningRun
    from purejaxppo.scaling.devices import split_cpu

    use_compile_cache()
    split_cpu(sources["devices"])
    options = {"dtype": sources["dtype"], "ignore": sources["ignore"]}
    reward = _load_reward(sources, options)
    model = language.load(sources["model"], devices=sources["devices"], **options)
    out = out or new_folder("runs", Path(sources["model"]).name)
    TuningRun(config, model, reward, out, seed).finish(sources, resume, True, checkpoint_seconds)
    metrics = folder.read_metrics(out)
    for name, update in (("first", 0), ("last", -1)):
        score, kl = metrics["score"][update], metrics["kl"][update]
        print(f"In the {name} update, the score was {score:.3f} and the KL {kl:.2f}.")
    print(f"The tuned model is in {out / folder.MODEL}")
    report([out])


def _load_reward(sources: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    from purejaxppo.language.models.files import read_config
    from purejaxppo.language.reward_model import OFFSET
    from purejaxppo.language.rewards import Reward

    name, label = sources["reward"], sources["label"]
    if not sources["reward_is_code"] and OFFSET not in read_config(name):
        return language.load_classifier(name, label, **options)
    if label is not None:
        raise ValueError(f"--label is for a classifier, and {name} is none.")
    if not sources["reward_is_code"]:
        return language.load_reward_model(name, **options)
    look_in_working_folder()
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:
        raise ValueError(f"The reward {name} can't be imported: {summarize(error)}") from error
    return found if isinstance(found, Reward) else language.text_reward(found)


def _parsed(name: str, value: Any) -> Any:
    if name not in SETTINGS:
        raise unknown_name("setting", name, SETTINGS)
    parse = SETTINGS[name].metadata["form"].parse
    if name == "lora_targets" and isinstance(value, list):
        value = ",".join(map(str, value))
    return parse(value) if isinstance(value, str) else value


def _lasting_name(source: str) -> str:
    """Make a folder's path absolute, so that a resume finds it from anywhere."""
    return str(Path(source).resolve()) if Path(source).exists() else source


def _refuse(flags: Mapping[str, Any]) -> None:
    if given := [flag_of(name) for name, value in flags.items() if value is not None]:
        raise ValueError(f"{', '.join(given)} can't be used on a run of tune.")
