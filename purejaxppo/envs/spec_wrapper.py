"""`SpecWrapper`: the base of a spec that changes how another one resets and steps."""

import dataclasses
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

from purejaxppo.core.types import PyTree
from purejaxppo.envs.spec import EnvSpec


@dataclass(frozen=True, eq=False, kw_only=True)
class SpecWrapper(EnvSpec):
    """A spec that has the fields of `inner`, and passes on whatever a subclass doesn't override."""

    inner: EnvSpec

    @classmethod
    def around(cls, inner: EnvSpec, **fields: Any) -> Self:
        shared = {field.name: getattr(inner, field.name) for field in dataclasses.fields(EnvSpec)}
        return cls(**shared | fields, inner=inner)

    @property
    def unwrapped(self) -> EnvSpec:
        return self.inner.unwrapped

    def rewrapped(self, inner: EnvSpec) -> EnvSpec:
        return dataclasses.replace(self, inner=self.inner.rewrapped(inner))

    @property
    def on_host(self) -> bool:  # type: ignore[override]
        return self.inner.on_host

    @property
    def is_team(self) -> bool:  # type: ignore[override]
        return self.inner.is_team

    @property
    def agents(self) -> int:
        return self.inner.agents

    def params(self, given: Any, over: PyTree = None) -> PyTree:
        return self.inner.params(given, over)

    def keeps_layout(self, params: PyTree) -> bool:
        return self.inner.keeps_layout(params)

    def original_errors(self) -> AbstractContextManager[None]:
        return self.inner.original_errors()

    def fingerprint(self) -> list[Any] | None:
        return self.inner.fingerprint()
