"""Looking inside a stack of wrappers, and copying it with changes. The original never changes."""

import inspect
import numbers
from collections.abc import Iterator
from typing import Any

from purejaxppo.envs.params import GYMNAX_LIMIT

_INNER_NAMES = ("env", "_env", "base_env", "_base_env", "inner_env", "wrapped_env")


def inner_name(wrapper: Any) -> str | None:
    """Return the name of the attribute that holds the wrapped environment, if there is one."""
    attributes = getattr(wrapper, "__dict__", {})
    return next((name for name in _INNER_NAMES if name in attributes), None)


def layers_of(env: Any) -> Iterator[Any]:
    """Yield `env` and each environment inside it, outermost first."""
    while env is not None:
        yield env
        name = inner_name(env)
        env = vars(env)[name] if name else None


def innermost(env: Any) -> Any:
    """Return the environment under all of its wrappers."""
    return list(layers_of(env))[-1]


def package_of(cls: type) -> str:
    """Return the top-level package that defines a class."""
    return cls.__module__.partition(".")[0]


def packages_of(env: Any) -> set[str]:
    """Return the packages that define an object's class and its base classes."""
    return {package_of(cls) for cls in type(env).__mro__}


def is_stock(env: Any, package: str) -> bool:
    """Say whether `env` is one of a package's environments: not wrapped, subclassed or patched."""
    if package_of(type(env)) != package or inner_name(env):
        return False
    return not any(map(callable, vars(env).values()))


def copied(env: Any, /, **changes: Any) -> Any:
    """Return a shallow copy with some attributes replaced.

    `copy.copy` would recurse for ever on a wrapper that forwards attributes with `__getattr__`.
    """
    copy = object.__new__(type(env))
    vars(copy).update(vars(env), **changes)
    return copy


def declared_limits(env: Any) -> dict[str, int]:
    """Return the time limits that are attributes of `env` itself, and not of one that it wraps."""
    found = {name: inspect.getattr_static(env, name, None) for name in ("time_limit", GYMNAX_LIMIT)}
    return {name: int(x) for name, x in found.items() if isinstance(x, numbers.Integral)}


def with_later_limits(env: Any) -> Any:
    """Copy the stack with every declared time limit one higher. With none, return `env` itself."""
    changes: dict[str, Any] = {name: limit + 1 for name, limit in declared_limits(env).items()}
    if name := inner_name(env):
        inner = with_later_limits(vars(env)[name])
        if inner is not vars(env)[name]:
            changes[name] = inner
    return copied(env, **changes) if changes and hasattr(env, "__dict__") else env
