"""Whether a probe's target exists, going by the source alone: importing an engine takes many seconds."""

import ast
import functools
from collections.abc import Callable, Iterator

from gpuprof_auto.settings.probe_table import Location


class SourceCode:
    """`read` gives the text of a path such as `package/module.py`, or None."""

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self._read = read
        self.statements = functools.cache(self._statements)

    def defines(self, at: Location) -> bool:
        body = self.statements(at.module)
        # A model's __call__ is torch's.
        for name in at.attribute.removesuffix(".__call__").split("."):
            if (node := next((node for node in _flattened(body) if _binds(node, name)), None)) is None:
                return False
            body = getattr(node, "body", [])
        return True

    def _statements(self, module: str) -> list[ast.stmt]:
        stem = module.replace(".", "/")
        try:
            return ast.parse(self._read(f"{stem}.py") or self._read(f"{stem}/__init__.py") or "").body
        except (SyntaxError, ValueError):
            return []


def _flattened(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        yield node
        if isinstance(node, ast.If | ast.Try):
            yield from _flattened(node.body + node.orelse)


def _binds(node: ast.stmt, name: str) -> bool:
    if isinstance(node, ast.ImportFrom):
        return any((alias.asname or alias.name) == name for alias in node.names)
    if isinstance(node, ast.Assign):
        return any(getattr(target, "id", None) == name for target in node.targets)
    return getattr(node, "name", None) == name
