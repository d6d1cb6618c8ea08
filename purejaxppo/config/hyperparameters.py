"""The numbers of a config that the program takes as data, its parts' among them."""

from collections.abc import Iterable
from typing import Any

from purejaxppo.config import checks
from purejaxppo.config.fields import Config


def traced_checks(config: Config) -> dict[str, checks.Check]:
    """Return the check of each, by the name that it has in `hparams`."""
    return {name: field.metadata["check"] for name, field in config._traced.items()}


def traced_values(config: Config) -> dict[str, Any]:
    def value(name: str) -> Any:
        part, _, setting = name.rpartition(".")
        return getattr(config._parts[part] if part else config, setting)

    return {name: value(name) for name in config._traced}


def check_has_effect(name: str, configs: Iterable[Config]) -> None:
    """A search over a setting that nothing reads would take as long as any other."""
    for config in configs:
        ignored = {*config._ignored, *["gae_lambda"] * (config.advantage != "gae")}
        if name not in ignored:
            return
    if name == "initial_std":
        raise ValueError("Varying initial_std has no effect, as the distribution isn't Gaussian.")
    raise ValueError(
        f"Varying {name} has no effect with algorithm={config.algorithm!r} and "
        f"advantage={config.advantage!r}."
    )
