"""The numbers of a config that the program takes as data, its parts' among them."""

from collections.abc import Iterable
from typing import Any

from purejaxppo.config import checks
from purejaxppo.config.fields import FIELDS, Config, part_settings
from purejaxppo.config.parts import setting_fields


def traced_checks(config: Config) -> dict[str, checks.Check]:
    """Return the check of each, by the name that it has in `hparams`."""
    fields = dict(FIELDS)
    for part in ("algorithm", "reward"):
        of_part = setting_fields(part_settings(part, getattr(config, part)))
        fields |= {f"{part}.{name}": field for name, field in of_part.items()}
    return {name: x.metadata["check"] for name, x in fields.items() if x.metadata["traced"]}


def traced_values(config: Config) -> dict[str, Any]:
    def value(name: str) -> Any:
        part, _, setting = name.rpartition(".")
        return getattr(part_settings(part, getattr(config, part)) if part else config, setting)

    return {name: value(name) for name in traced_checks(config)}


def check_has_effect(name: str, configs: Iterable[Config]) -> None:
    """A search over a setting that nothing reads would take as long as any other."""
    for config in configs:
        ignored = {*config._ignored, *["gae_lambda"] * (config.advantage != "gae")}
        if name not in ignored:
            return
    raise ValueError(
        f"Varying {name} has no effect with algorithm={config.algorithm!r} and "
        f"advantage={config.advantage!r}."
    )
