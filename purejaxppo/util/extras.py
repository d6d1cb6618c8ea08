"""Libraries that only an extra installs."""

from importlib import import_module
from types import ModuleType


def from_extra(module: str, extra: str) -> ModuleType:
    """Import the module, or raise a `ValueError` with the command that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(
            f"This needs the {extra} extra ({error}). Install it with "
            f"pip install 'purejaxppo[{extra}]', or in a checkout, pip install '.[{extra}]'."
        ) from error
