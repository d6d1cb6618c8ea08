"""What Rejax needs to run on gymnax 1.1."""

from typing import Any

import gymnax
from gymnax.wrappers import LegacyStepAPIWrapper


class FiveValueSteps(LegacyStepAPIWrapper):
    def __deepcopy__(self, memo: Any) -> "FiveValueSteps":
        return self  # Rejax copies its environment, and copying a gymnax wrapper never ends


def for_rejax(name: str) -> tuple[Any, Any]:
    """The environment and its parameters."""
    if not name.startswith("brax/"):
        env, params = gymnax.make(name)
        return FiveValueSteps(env), params
    from brax.envs import create
    from rejax.compat.brax2gymnax import Brax2GymnaxEnv

    class Brax(Brax2GymnaxEnv):
        """Brax's own wrapper restarts it from its first state, so Rejax pays for no resets."""

        step, reset = Brax2GymnaxEnv.step_env, Brax2GymnaxEnv.reset_env

        def __deepcopy__(self, memo: Any) -> "Brax":
            return self

    env = Brax(create(name.removeprefix("brax/")))
    return env, env.default_params
