"""Settings that belong to one part, such as the algorithm, and have dotted names."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from purejaxppo.config import checks

PARTS = ("network", "algorithm", "advantage", "reward")


def static(default: Any, check: checks.Check) -> Any:
    """Declare a field that shapes the program, so that changing it compiles again."""
    return dataclasses.field(default=default, metadata={"check": check, "traced": False})


def traced(default: float | None, check: checks.Check) -> Any:
    """Declare a number that the program takes as data, so `hparams` can sweep it."""
    return dataclasses.field(default=default, metadata={"check": check, "traced": True})


class Settings:
    """The base of a frozen dataclass whose `static` and `traced` fields are checked when built."""

    part: ClassVar[str]

    def __post_init__(self) -> None:
        for name, value in checked_settings(self.part, self).items():
            object.__setattr__(self, name.rpartition(".")[2], value)


def setting_fields(part: str, settings: Any) -> dict[str, dataclasses.Field[Any]]:
    """Return the fields that aren't data, by dotted name.

    Of a user's own objective or extension, the floats are traced.
    """
    if not dataclasses.is_dataclass(settings):
        return {}
    fields = {f"{part}.{x.name}": x for x in dataclasses.fields(settings) if x.init}
    if isinstance(settings, Settings):
        return {name: field for name, field in fields.items() if "check" in field.metadata}
    inferred = {}
    for name, field in fields.items() if part.startswith(("algorithm", "extensions.")) else ():
        is_optional = field.type in (float | None, "float | None") and part != "algorithm"
        if field.type in (float, "float") or (
            is_optional and getattr(settings, field.name) is not None
        ):
            inferred[name] = traced(
                None, checks.finite if part == "algorithm" else checks.any_number
            )
        elif isinstance(getattr(settings, field.name), str | int | float | None):
            inferred[name] = static(None, lambda _, value: value)
    return inferred


def dotted(part: str, settings: Any) -> dict[str, Any]:
    return {x: getattr(settings, x.rpartition(".")[2]) for x in setting_fields(part, settings)}


def checked_settings(part: str, settings: Any) -> dict[str, Any]:
    """Return `dotted`, with each value as its check tidies it."""
    fields = setting_fields(part, settings)
    return {x: fields[x].metadata["check"](x, value) for x, value in dotted(part, settings).items()}


def with_numbers(part: str, settings: Any, hparams: Mapping[str, Any]) -> Any:
    """Copy it, with a run's traced numbers as its attributes. Its code then can't miss a sweep."""
    names = [name for name in setting_fields(part, settings) if name in hparams]
    swept = copy.copy(settings) if names else settings
    for name in names:
        object.__setattr__(swept, name.rpartition(".")[2], hparams[name])
    return swept
