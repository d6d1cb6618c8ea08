"""Settings that belong to one part, such as the algorithm, and have dotted names."""

import dataclasses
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
        for name, field in setting_fields(self).items():
            value = field.metadata["check"](f"{self.part}.{name}", getattr(self, name))
            object.__setattr__(self, name, value)


def setting_fields(settings: Any) -> dict[str, dataclasses.Field[Any]]:
    """Return the fields that aren't data. Of a user's own dataclass, the floats are traced."""
    if not dataclasses.is_dataclass(settings):
        return {}
    fields = [field for field in dataclasses.fields(settings) if field.init]
    if isinstance(settings, Settings):
        return {field.name: field for field in fields if "check" in field.metadata}
    inferred = {}
    for field in fields:
        if field.type in (float, "float"):
            inferred[field.name] = traced(None, checks.finite)
        elif isinstance(getattr(settings, field.name), str | int | float | None):
            inferred[field.name] = static(None, lambda _, value: value)
    return inferred if hasattr(settings, "objective") else {}


def dotted(part: str, settings: Any) -> dict[str, Any]:
    return {f"{part}.{name}": getattr(settings, name) for name in setting_fields(settings)}
