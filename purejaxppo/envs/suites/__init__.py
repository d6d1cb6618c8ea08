"""Other libraries' environments behind the gymnax 1.x interface.

Each suite has a module with `build`, from a name to the suite's own environment, and `adapt`. It is
imported only when used. No adapter resets by itself: `EnvSpec` does, where an episode has ended.
"""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from difflib import get_close_matches
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax

from purejaxppo.envs.suites.shared import package_of
from purejaxppo.util.errors import summarize, unknown_name
from purejaxppo.util.extras import from_extra

# Each suite, which is also its extra, with the package that defines its environments.
SUITES = {
    "brax": "brax",
    "playground": "mujoco_playground",
    "jumanji": "jumanji",
    "navix": "navix",
    "craftax": "craftax",
    "jaxmarl": "jaxmarl",
    "pgx": "pgx",
    "xminigrid": "xminigrid",
    "gymnasium": "gymnasium",
}


def by_name(name: str, kwargs: Mapping[str, Any]) -> Any:
    """Return the environment for a gymnax name, `suite/name` or `module:factory`."""
    # Suites make arrays as they are imported and built, and some print.
    with jax.ensure_compile_time_eval(), redirect_stdout(sys.stderr):
        name, build = _find(name)
        try:
            env = build(**kwargs)
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            given = f" with env_kwargs={kwargs!r}" if kwargs else ""
            raise ValueError(f"{name} can't be built{given}: {summarize(error)}") from error
    return env


def canonical_name(name: str) -> str:
    """Names match in any letter case. This is the suite's own spelling."""
    if ":" in name:
        return name
    with jax.ensure_compile_time_eval(), redirect_stdout(sys.stderr):
        return _find(name)[0]


def _find(name: str) -> tuple[str, Callable[..., Any]]:
    prefix, slash, rest = name.partition("/")
    if ":" in rest and prefix.lower() == "gymnasium":  # which imports the module, and looks it up
        return name, partial(from_extra(f"{__name__}.gymnasium", "gymnasium").build, rest)
    if ":" in name:
        try:
            return name, pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"env={name!r} can't be imported: {summarize(error)}") from error
    suite, wanted = (prefix.lower(), rest) if slash else ("gymnax", name)
    if suite not in (*SUITES, "gymnax"):
        raise unknown_name("suite", prefix, SUITES)
    module = from_extra(f"{__name__}.{suite}", suite)
    full_names = {x: x if suite == "gymnax" else f"{suite}/{x}" for x in module.names()}
    by_lowercase = {known.lower(): known for known in full_names}
    known = wanted if wanted in full_names else by_lowercase.get(wanted.lower())
    if known is None:
        is_a_typo = slash or get_close_matches(name.lower(), by_lowercase, cutoff=0.85)
        if not is_a_typo and (found := _in_other_suites(name)):
            raise ValueError(f"env={name!r} needs its suite's prefix: {' or '.join(found)}.")
        unknown = unknown_name("env", name, full_names.values())
        prefixes = f" Other suites' names start with {'/, '.join(SUITES)}/, as brax/walker2d does."
        raise unknown if slash else ValueError(f"{unknown}{prefixes}")
    return full_names[known], partial(module.build, known)


def _in_other_suites(name: str) -> list[str]:
    installed = (suite for suite, package in SUITES.items() if find_spec(package))
    return [
        f"{suite}/{known}"
        for suite in installed
        for known in from_extra(f"{__name__}.{suite}", suite).names()
        if known.lower() == name.lower()
    ]


def adapted(env: Any) -> Any:
    """Return `env` in its suite's adapter, if it belongs to one of them."""
    suite = suite_of(env)
    return from_extra(f"{__name__}.{suite}", suite).adapt(env) if suite else env


def suite_of(env: Any) -> str | None:
    # Projects often copy JaxMARL's base class. gymnax's has a `step_env` too, with a `reset_env`.
    if hasattr(env, "agents") and hasattr(type(env), "step_env") and not hasattr(env, "reset_env"):
        return "jaxmarl"
    packages = set(map(package_of, type(env).__mro__))
    return next((suite for suite, package in SUITES.items() if package in packages), None)
