"""Other libraries' environments: finding one by name, and choosing its adapter.

Each suite has a module here, which is imported only when it is used. It defines:

- `names()`, which lists the suite's environments.
- `build(name, **kwargs)`, which returns the suite's own object for a name.
- `adapt(env)`, which returns that object as an `Environment`. gymnax's objects need no such
  adapter, and Gymnasium's go to `host.py`.
- `traits(env)`, only if the suite has `Traits` that must hold under a user's wrappers.

No adapter resets automatically. `EnvSpec` does that, where an episode has ended, or takes a start
from a pool if the adapter's `Traits` ask for one.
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

from purejaxppo.envs.protocol import Traits
from purejaxppo.envs.wrappers import innermost, packages_of
from purejaxppo.util.errors import summarize, unknown_name
from purejaxppo.util.extras import from_extra

# Each suite's name, which is also that of its extra, and the package that it is imported as.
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
    """Build the environment for a gymnax name, `suite/name` or `module:factory`, with `kwargs`."""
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
    """Return a name, which may be in any letter case, as its suite spells it."""
    if ":" in name:
        return name
    with jax.ensure_compile_time_eval(), redirect_stdout(sys.stderr):
        return _find(name)[0]


def _find(name: str) -> tuple[str, Callable[..., Any]]:
    """Return the canonical name, and a function from `env_kwargs` to the environment."""
    prefix, slash, rest = name.partition("/")
    if ":" in rest and prefix.lower() == "gymnasium":  # Gymnasium imports `module:Env-v0` itself
        return name, partial(_module("gymnasium").build, rest)
    if ":" in name:
        try:
            return name, pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"env={name!r} can't be imported: {summarize(error)}") from error
    suite, wanted = (prefix.lower(), rest) if slash else ("gymnax", name)
    if suite not in (*SUITES, "gymnax"):
        raise unknown_name("suite", prefix, SUITES)
    module = _module(suite)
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


def _module(suite: str) -> Any:
    return from_extra(f"{__name__}.{suite}", suite)


def _in_other_suites(name: str) -> list[str]:
    """Return the full names of installed environments that are called `name` in their suite."""
    installed = (suite for suite, package in SUITES.items() if find_spec(package))
    return [
        f"{suite}/{known}"
        for suite in installed
        for known in _module(suite).names()
        if known.lower() == name.lower()
    ]


def adapted(env: Any) -> Any:
    """Return `env` in its suite's adapter, or unchanged if it belongs to none of `SUITES`."""
    suite = suite_of(env)
    return _module(suite).adapt(env) if suite else env


def suite_of(env: Any) -> str | None:
    """Return the one of `SUITES` whose interface `env` has, or None."""
    # Projects often copy JaxMARL's base class. gymnax's has a `step_env` too, with a `reset_env`.
    if hasattr(env, "agents") and hasattr(type(env), "step_env") and not hasattr(env, "reset_env"):
        return "jaxmarl"
    packages = packages_of(env)
    return next((suite for suite, package in SUITES.items() if package in packages), None)


def traits_of(env: Any) -> Traits:
    """Return what a suite knows about the environment under all of `env`'s wrappers."""
    core = innermost(env)
    for suite in ("craftax", "gymnax", "xminigrid"):
        if suite in packages_of(core):
            traits: Traits = _module(suite).traits(core)
            # A wrapper may change the observations.
            return traits if core is env else traits._replace(has_binary_obs=False)
    return Traits()
