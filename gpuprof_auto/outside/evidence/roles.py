"""What each span does. Analysis asks for a role, and never names an engine's span."""

import functools
from collections.abc import Mapping

from gpuprof_auto.settings.engine_tables import built_in_tables


class Roles(dict[str, str]):
    """By the span's name. A step log has its own; traces and logs of format 1 go by the built-in tables."""

    @classmethod
    def of(cls, logged: Mapping[str, str]) -> "Roles":
        return cls(_built_in() | dict(logged))

    def names(self, role: str) -> tuple[str, ...]:
        return tuple(name for name, its_role in self.items() if its_role == role)


@functools.cache
def _built_in() -> dict[str, str]:
    return {probe.name: probe.role for table in built_in_tables() for probe in table.probes if probe.role}
