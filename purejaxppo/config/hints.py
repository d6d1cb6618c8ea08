"""Suggestions for an unknown setting.

`hints.toml` lists what SB3, CleanRL, Brax, Rejax, JaxMARL and PureJaxRL call our settings.
"""

import tomllib
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.resources import files

_TABLES = tomllib.loads((files(__package__) / "hints.toml").read_text("utf-8"))
_OURS = {theirs: ours for ours, names in _TABLES["their_names"].items() for theirs in names}
_ADVICE = {theirs: text for text, names in _TABLES["no_counterpart"].items() for theirs in names}
_NOT_SETTINGS = {
    "seed": "It is no setting: call train with jax.random.key(seed), or runs.train with seed=",
    "seeds": "It is no setting: vmap train over split keys, or call runs.train with seeds=",
}


def unknown_keys(what: str, keys: Iterable[object], choices: Iterable[str]) -> ValueError:
    """Return one error that names all the unknown `keys`, each with a suggestion from `choices`."""
    choices = list(choices)
    each = " ".join(f"Unknown {what} {key!r}.{hint(key, choices)}" for key in keys)
    return ValueError(f"{each} The choices are: {', '.join(choices)}.")


def hint(key: object, choices: list[str]) -> str:
    """Return a sentence of advice about `key` that starts with a space, or "" if there is none.

    If another library has this key, the advice goes by its meaning, and otherwise by its spelling.
    """
    name = str(key).lower().replace("-", "_")
    ours = _OURS.get(name, name)
    if ours in choices:
        return f" Did you mean {ours!r}?"
    if advice := _ADVICE.get(name) or _NOT_SETTINGS.get(ours):
        return f" {advice}."
    if ours in _TABLES["their_names"]:
        return f" Our name for it is {ours!r}, which can't be set here."
    similar = get_close_matches(name, choices, n=1, cutoff=0.6)
    return f" Did you mean {similar[0]!r}?" if similar else ""
