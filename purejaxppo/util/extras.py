"""Importing optional libraries, and putting off the import of slow ones."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def imported_when_used(*names: str) -> Iterator[None]:
    """Give code that imports these modules a stand-in, which loads the real one at its first use.

    `importlib`'s own lazy modules won't do, as an `import` statement loads them.
    """
    stand_ins = [_StandIn(name) for name in names if name not in sys.modules]
    sys.modules.update({module.__name__: module for module in stand_ins})
    try:
        yield
    finally:
        for module in stand_ins:
            module.withdraw()


class _StandIn(ModuleType):
    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # the import system and `inspect` probe for these
            raise AttributeError(name)
        self.withdraw()
        return getattr(import_module(self.__name__), name)
