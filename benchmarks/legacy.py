"""What Rejax needs to run on gymnax 1.1."""

from typing import Any

from gymnax.wrappers import LegacyStepAPIWrapper


class FiveValueSteps(LegacyStepAPIWrapper):
    def __deepcopy__(self, memo: Any) -> "FiveValueSteps":
        return self  # Rejax copies its environment, and copying a gymnax wrapper never ends
