"""How settings are declared: `static` and `traced` fields, in `Config` or in one of its parts.

A part is an object in a `Config` that has settings of its own, such as `TRPO(max_kl=0.02)`. Those
settings have dotted names, such as `algorithm.max_kl`, wherever settings are listed flat.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from purejaxppo.config import checks, text

PARTS = ("network", "algorithm", "advantage", "reward", "opponents")


def static(default: Any, check: checks.Check, help: str = "", form: text.Form | None = None) -> Any:
    """Declare a setting that is fixed at compile time. Another value is another program.

    Args:
        default: The value when none is given.
        check: Validates a value and returns it normalised. See `purejaxppo.config.checks`.
        help: A few words for `--help`.
        form: How flags and files write the value. Without it, a `bool` default makes a switch, a
            `str` default makes a choice in any letter case, and any other makes a number.
    """
    form = form or {bool: text.SWITCH, str: text.CHOICE}.get(type(default), text.NUMBER)
    metadata = {"traced": False, "check": check, "help": help, "form": form}
    return dataclasses.field(default=default, metadata=metadata)


def traced(default: float | None, check: checks.Check, help: str = "") -> Any:
    """Declare a number that the program takes as data, so `hparams` can sweep it without compiling.

    The arguments are those of `static`.
    """
    metadata = {"traced": True, "check": check, "help": help, "form": text.NUMBER}
    return dataclasses.field(default=default, metadata=metadata)


class Settings:
    """The base of a built-in part: a frozen dataclass whose fields are checked when it is built."""

    part: ClassVar[str]  # the prefix of its dotted names

    def __post_init__(self) -> None:
        for name, value in checked_settings(self.part, self).items():
            object.__setattr__(self, _attribute(name), value)


def setting_fields(part: str, settings: Any) -> dict[str, dataclasses.Field[Any]]:
    """Return the declaration of each of a part's settings, by dotted name.

    A built-in part declares its settings with `static` and `traced`. A custom objective or
    extension is a plain dataclass, whose `float` fields are traced and whose other scalar fields
    are static. Fields that hold anything else, such as arrays, are data and not settings.
    """
    if not dataclasses.is_dataclass(settings):
        return {}
    fields = {f"{part}.{field.name}": field for field in dataclasses.fields(settings) if field.init}
    if isinstance(settings, Settings):
        return {name: field for name, field in fields.items() if "check" in field.metadata}
    is_extension = part.startswith("extensions.")
    if not is_extension and part != "algorithm":
        return {}
    inferred = {}
    for name, field in fields.items():
        value = getattr(settings, field.name)
        is_set_optional = field.type in (float | None, "float | None") and value is not None
        if field.type in (float, "float") or (is_extension and is_set_optional):
            inferred[name] = traced(None, checks.any_number if is_extension else checks.finite)
        elif isinstance(value, str | int | float | None):
            inferred[name] = static(None, lambda _, value: value)
    return inferred


def dotted(part: str, settings: Any) -> dict[str, Any]:
    """Return the value of each of a part's settings, by dotted name."""
    return {name: getattr(settings, _attribute(name)) for name in setting_fields(part, settings)}


def checked_settings(part: str, settings: Any) -> dict[str, Any]:
    """Return the same as `dotted`, with each value checked and normalised."""
    return {
        name: field.metadata["check"](name, getattr(settings, _attribute(name)))
        for name, field in setting_fields(part, settings).items()
    }


def with_numbers(part: str, settings: Any, hparams: Mapping[str, Any]) -> Any:
    """Return a copy of a part whose traced attributes hold the run's values from `hparams`.

    A user's code that reads `self.scale` then gets the swept or scheduled value.
    """
    names = [name for name in setting_fields(part, settings) if name in hparams]
    swept = copy.copy(settings) if names else settings
    for name in names:
        object.__setattr__(swept, _attribute(name), hparams[name])
    return swept


def _attribute(dotted_name: str) -> str:
    return dotted_name.rpartition(".")[2]
