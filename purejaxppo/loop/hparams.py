"""The traced numbers of a run: the config's, overridden by the caller's."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import Config, traced_checks, traced_values
from purejaxppo.config.hints import unknown_keys
from purejaxppo.core.types import Hparams


def resolve_hparams(config: Config, overrides: Mapping[str, Any] | None) -> Hparams:
    """Return one float32 scalar for each traced number. A limit of None becomes an infinite one."""
    if not isinstance(overrides, Mapping | None):
        raise ValueError(
            f"hparams must be a dict, such as {{'learning_rate': 3e-4}}, not {overrides!r}."
        )
    values, checks = traced_values(config), traced_checks(config)
    for name, value in _by_name(overrides or {}, checks).items():
        if getattr(value, "ndim", 0) or isinstance(value, list | tuple):
            raise ValueError(
                f"hparams[{name!r}] must be one number. To sweep several, map over them: "
                "jax.vmap(train)(keys, hparams)."
            )
        # A traced value is unknown until the program runs, so its range can't be checked.
        values[name] = value if isinstance(value, jax.core.Tracer) else checks[name](name, value)
    return {
        name: jnp.asarray(math.inf if value is None else value, jnp.float32)
        for name, value in values.items()
    }


def _by_name(overrides: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Keys are spelled as in a config mapping: in any letter case, or as PureJaxRL's `LR`."""
    names = {"lr": "learning_rate"} | {x.lower(): x for x in known}
    named = {key: key if key in known else names.get(str(key).lower()) for key in overrides}
    if unknown := [key for key, name in named.items() if name not in known]:
        error = unknown_keys("hyperparameter", unknown, known)
        if str(unknown[0]).startswith("extensions."):
            raise ValueError(
                f"{error} An extension must be a dataclass, with a field of type float."
            )
        raise ValueError(f"{error} Every other setting is static: set it in the Config.")
    # Another spelling is the later word, as in `{**state.hparams, "LR": rate}`.
    keys = sorted(overrides, key=lambda key: key not in known)
    return {str(named[key]): overrides[key] for key in keys}
