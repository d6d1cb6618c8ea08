"""gymnax, whose interface is the native one. Importing it takes seconds, for pyplot and seaborn."""

from typing import Any

import gymnax


def names() -> list[str]:
    return list(gymnax.registered_envs)


def build(name: str, **kwargs: Any) -> Any:
    return gymnax.make(name, **kwargs)[0]
