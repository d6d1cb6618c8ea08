"""Helpers for raising errors and warnings that name the cause and the remedy."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches

_IS_STORED = ContextVar("is_stored", default=False)


class LostContactError(OSError):
    """Another process of the job has died, or the network has."""


def warn(message: str) -> None:
    """Warn of a call that works, but probably not as it was meant."""
    warnings.warn(message, stacklevel=3)


def refuse_if_new(message: str) -> None:
    """Raise `ValueError` for a setup that would learn wrongly, except inside `opening_stored`.

    An earlier release may have allowed the setup, and what it stored must still open.
    """
    if not _IS_STORED.get():
        raise ValueError(message)


@contextmanager
def opening_stored() -> Iterator[None]:
    """Switch `refuse_if_new` off, for a block or function that opens a stored run or policy."""
    token = _IS_STORED.set(True)
    try:
        yield
    finally:
        _IS_STORED.reset(token)


@contextmanager
def blamed_on(source: object) -> Iterator[None]:
    """Put `source`, such as a file's name, before the message of any `ValueError` in the block."""
    try:
        yield
    except ValueError as error:
        if not source:
            raise
        raise ValueError(f"{source}: {error}") from error


def summarize(error: BaseException) -> str:
    """Return the type and first line of an error from a user's code; JAX's run to many lines."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


def name_of(value: object) -> str:
    """Return the name of a function or a class, or else of the object's class."""
    return str(getattr(value, "__name__", type(value).__name__))


def unknown_name(what: str, name: object, choices: Iterable[str]) -> ValueError:
    """Return the error for a name that is not among `choices`, with the nearest one that is."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    message = f"Unknown {what} {name!r}."
    if similar := get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=0.5):
        message += f" Did you mean {by_lowercase[similar[0]]!r}?"
    return ValueError(f"{message} The choices are: {', '.join(by_lowercase.values()) or 'none'}.")
