"""gymnax, whose interface is the native one."""

from typing import Any

from purejaxppo.util.extras import imported_when_used

# They take longer to import than JAX does, and gymnax needs them only to draw.
with imported_when_used("matplotlib.pyplot", "seaborn"):
    import gymnax


def names() -> list[str]:
    return list(gymnax.registered_envs)


def build(name: str, **kwargs: Any) -> Any:
    return gymnax.make(name, **kwargs)[0]
