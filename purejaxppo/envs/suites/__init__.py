"""Other libraries' environments behind the gymnax 1.x interface.

Each suite has a module with `build`, from a name to the suite's own environment, and `adapt`. It is
imported only when used. No adapter resets by itself: `EnvSpec` does, where an episode has ended.
"""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from importlib import import_module
from typing import Any

import jax

from purejaxppo.errors import summarize, unknown_name

# Each suite, which is also its extra, with the package that defines its environments.
SUITES = {
    "brax": "brax",
    "playground": "mujoco_playground",
    "jumanji": "jumanji",
    "navix": "navix",
    "craftax": "craftax",
}


def by_name(name: str, kwargs: Mapping[str, Any]) -> Any:
    """The adapted environment for `suite/name`, or for a gymnax name, in any letter case."""
    prefix, slash, rest = name.partition("/")
    suite, wanted = (prefix.lower(), rest) if slash else ("gymnax", name)
    if suite not in (*SUITES, "gymnax"):
        raise unknown_name("suite", prefix, SUITES)
    # Suites make arrays as they are imported and built, and some print.
    with jax.ensure_compile_time_eval(), redirect_stdout(sys.stderr):
        module = _import(suite)
        names = module.names()
        by_lowercase = {known.lower(): known for known in names}
        known = wanted if wanted in names else by_lowercase.get(wanted.lower())
        if known is None:
            raise unknown_name("env", name, [f"{prefix}/{x}" if slash else x for x in names])
        try:
            env = module.build(known, **kwargs)
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            raise ValueError(
                f"{known} can't be built with env_kwargs={kwargs!r}: {summarize(error)}"
            ) from error
    return adapted(env)


def adapted(env: Any) -> Any:
    """`env` in its suite's adapter, if it belongs to one of them."""
    packages = {kind.__module__.partition(".")[0] for kind in type(env).__mro__}
    for suite, package in SUITES.items():
        if package in packages:
            return _import(suite).adapt(env)
    return env


def _import(suite: str) -> Any:
    try:
        return import_module(f"{__name__}.{suite}")
    except ModuleNotFoundError as error:
        raise ValueError(
            f"The {suite} suite is not installed ({error}). Install it with "
            f"pip install 'purejaxppo[{suite}]', or in a checkout, pip install '.[{suite}]'."
        ) from error
