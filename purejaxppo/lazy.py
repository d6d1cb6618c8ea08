"""Imports that wait until they are needed: JAX takes seconds, which `--help` should not pay."""

from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any


def on_first_use(package: str, names: Mapping[str, tuple[str, ...]]) -> Callable[[str], Any]:
    """A package's `__getattr__`, from the public `names` of each of its modules."""
    module_of = {name: module for module in names for name in names[module]}

    def find(name: str) -> Any:
        if name not in module_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{module_of[name]}"), name)

    return find


def from_extra(module: str, extra: str) -> ModuleType:
    """The module, or a `ValueError` with the command that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(
            f"This needs the {extra} extra ({error}). Install it with "
            f"pip install 'purejaxppo[{extra}]', or in a checkout, pip install '.[{extra}]'."
        ) from error
