"""From a search space to the settings that are tried, and from a setting to its config."""

import math
import random
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from purejaxppo.config import Config, Range, as_config, built_in_name
from purejaxppo.config.fields import FIELDS
from purejaxppo.config.mapping import OPEN_PARTS, STATIC_SETTINGS, by_field
from purejaxppo.config.parts import PARTS
from purejaxppo.config.ranges import rounded_at, value_at
from purejaxppo.envs.params import override_params

ENV_PARAMS, ENV_KWARGS = "env_params.", "env_kwargs."
_MAX_SETTINGS = 100_000

Space = dict[str, Range | list[Any]]
Setting = dict[str, Any]  # a value for each name in the space


def checked_space(given: Mapping[str, Any]) -> Space:
    """Return it with proper names, and lists for any kind of sequence."""
    if not isinstance(given, Mapping) or not given:
        raise ValueError("space must name what to vary, such as {'learning_rate': [1e-4, 1e-3]}.")
    of_env = [name for name in given if str(name).startswith((ENV_PARAMS, ENV_KWARGS))]
    space = by_field({name: given[name] for name in given if name not in of_env})
    if len(space) + len(of_env) != len(given):
        raise ValueError(f"Each name in the space must be one field, unlike in {list(given)}.")
    if "env" in space:
        raise ValueError("env can't vary, as returns can't be ranked across environments.")
    for name in ("env_params", "env_kwargs"):
        if name in space:
            raise ValueError(f"To vary {name}, name one entry at a time: '{name}.NAME'.")
    space |= {name: given[name] for name in of_env}
    return {name: _checked_values(name, values) for name, values in space.items()}


def choose_settings(
    space: Space, trials: int | None, seed: int, whole_numbers: Sequence[str] = ()
) -> list[Setting]:
    """Take the whole grid, or up to `trials` random settings that are all different draws."""
    if trials is None and any(isinstance(values, Range) for values in space.values()):
        raise ValueError("A range can't be part of a grid. Set trials, for a random search.")
    choices = {
        name: _integers(name, values) if isinstance(values, Range) else values
        for name, values in space.items()
        if isinstance(values, list) or name in whole_numbers
    }
    size = math.prod(map(len, choices.values())) if len(choices) == len(space) else math.inf
    if (count := min(size, trials or size)) > _MAX_SETTINGS:
        raise ValueError(f"{count:,} settings are too many. Set trials to {_MAX_SETTINGS} or less.")
    if count == size:
        return [dict(zip(space, values, strict=True)) for values in product(*choices.values())]

    rng = random.Random(seed)  # whose `random` gives the same numbers in every Python

    def draw(name: str) -> tuple[Any, Any]:
        """Return what tells this draw from others, and its value."""
        values, share = space[name], rng.random()
        if isinstance(values, list):
            return (index := int(share * len(values))), values[index]
        if name not in choices:
            return share, rounded_at(values, share)
        widened = Range(choices[name][0], choices[name][-1] + 1, values.log)
        return (whole := math.floor(value_at(widened, share))), whole

    settings: dict[tuple[Any, ...], Setting] = {}
    while len(settings) < count:
        marks, values = zip(*map(draw, space), strict=True)
        settings[marks] = dict(zip(space, values, strict=True))
    return list(settings.values())


def _integers(name: str, span: Range) -> Sequence[Any]:
    if max(-span.low, span.high) >= 2**31:
        raise ValueError(f"{name} is a whole number, and {span} is too large for JAX's integers.")
    if integers := range(math.ceil(span.low), math.floor(span.high) + 1):
        return integers
    raise ValueError(f"{name} is a whole number, and there is none in {span}.")


def config_with(base: Config, setting: Setting) -> Config:
    fields = {name: getattr(base, name) for name in FIELDS}
    fields |= {x: setting[x] for x in setting if not x.startswith((ENV_PARAMS, ENV_KWARGS))}
    for part in filter(setting.__contains__, PARTS):
        if setting[part] == (built_in_name(part, getattr(base, part)) or ""):
            fields[part] = getattr(base, part)  # with its settings, as the flag would leave it
    if changes := entries(setting, ENV_KWARGS):
        fields["env_kwargs"] = {**(base.env_kwargs or {}), **changes}
    if changes := entries(setting, ENV_PARAMS):
        is_object = not isinstance(base.env_params, Mapping | None)
        fields["env_params"] = (
            override_params(base.env_params, changes)
            if is_object
            else {**(base.env_params or {}), **changes}
        )
    return as_config(fields)


def entries(setting: Setting, prefix: str) -> dict[str, Any]:
    return {x.removeprefix(prefix): setting[x] for x in setting if x.startswith(prefix)}


def _checked_values(name: str, values: Any) -> Range | list[Any]:
    if isinstance(values, Range):
        is_of_a_part = name.startswith((ENV_PARAMS, *OPEN_PARTS))
        is_traced = name in FIELDS and FIELDS[name].metadata["traced"]
        if not is_traced and (name in STATIC_SETTINGS or not is_of_a_part):
            raise ValueError(f"{name} is static, so each value is a compile: list its values.")
        return values
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise ValueError(f"{name}={values!r} must be a list of values to try, or a range.")
    values = [x.tolist() if hasattr(x, "tolist") else x for x in values]
    for index, value in enumerate(values):
        if value in values[:index]:
            raise ValueError(f"{name} has the value {value!r} twice.")
    return values
