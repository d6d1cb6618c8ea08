"""What other libraries call our settings: SB3, CleanRL, Brax, Rejax, JaxMARL and PureJaxRL."""

import tomllib
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.resources import files

_TABLES = tomllib.loads((files(__package__) / "hints.toml").read_text("utf-8"))
_OURS = {theirs: ours for ours, names in _TABLES["their_names"].items() for theirs in names}
_ADVICE = {theirs: text for text, names in _TABLES["no_counterpart"].items() for theirs in names}
_OF_THE_CALL = {
    "seed": "It is no setting: call train with jax.random.key(seed), or runs.train with seed=",
    "seeds": "It is no setting: vmap train over split keys, or call runs.train with seeds=",
}


def unknown_keys(what: str, keys: Iterable[object], choices: Iterable[str]) -> ValueError:
    """Return one error for all of `keys`, each with what was probably meant."""
    choices = list(choices)
    each = " ".join(f"Unknown {what} {key!r}.{hint(key, choices)}" for key in keys)
    return ValueError(f"{each} The choices are: {', '.join(choices)}.")


def hint(key: object, choices: list[str]) -> str:
    """Suggest a name: by meaning if another library has this key, or else by spelling."""
    name = str(key).lower().replace("-", "_")
    ours = _OURS.get(name, name)
    if ours in choices:
        return f" Did you mean {ours!r}?"
    if advice := _ADVICE.get(name) or _OF_THE_CALL.get(ours):
        return f" {advice}."
    if ours in _TABLES["their_names"]:
        return f" Our name for it is {ours!r}, which can't be set here."
    return "".join(f" Did you mean {x!r}?" for x in get_close_matches(name, choices, 1, 0.6))
