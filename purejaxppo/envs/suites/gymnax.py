"""gymnax, whose interface is the native one."""

from typing import Any

from purejaxppo.envs.spec import Traits
from purejaxppo.util.extras import imported_when_used

# They take longer to import than JAX does, and gymnax needs them only to draw.
with imported_when_used("matplotlib.pyplot", "seaborn"):
    import gymnax


def names() -> list[str]:
    return list(gymnax.registered_envs)


def build(name: str, **kwargs: Any) -> Any:
    return gymnax.make(name, **kwargs)[0]


def traits(env: Any) -> Traits:
    """gymnax flags every time limit as a truncation, even where it is the task's own end."""
    tasks = gymnax.environments
    finite = (
        *(tasks.BernoulliBandit, tasks.GaussianBandit, tasks.DiscountingChain),
        *(tasks.MetaMaze, tasks.PointRobot, tasks.MinFreeway),
    )
    is_minatar = type(env).__module__.startswith("gymnax.environments.minatar.")
    return Traits(ends_at_limit=isinstance(env, finite), has_binary_obs=is_minatar)
