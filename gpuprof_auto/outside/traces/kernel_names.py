"""A kernel's own name, without the types that C++ puts around it. Those name every kind of thing."""

import re
from functools import lru_cache

# These only launch the class that is their first type, which may be another of them.
_LAUNCHER = re.compile(r"(ck_tile::kentry|cutlass::(Kernel2?|device_kernel)|enable_sm\w+)$")
_IS_CPP = re.compile(r"\w[<(]")
_UNNAMED = re.compile(r"(\(anonymous namespace\)|<unnamed>|_GLOBAL__N_\w*)::")
_FIRST_CLASS = re.compile(r"(?<![\w(])[A-Za-z_][\w:]*(?=[<>,])")
_MANGLED_PART = re.compile(r"L?(\d{1,4})")
_BEFORE_FIRST_CLASS = re.compile(r"I(L[a-z]n?\d+E)*N?(S\w?_)?")


@lru_cache(1 << 14)
def own_name(name: str) -> str:
    """With its namespace. A name that is not C++ stays as it is."""
    if name.startswith("_Z"):
        return _demangled(name)
    if not _IS_CPP.search(name):
        return name
    name = _UNNAMED.sub("", name)
    own = (re.split("[<(]", _without_brackets(name))[0].split() or [name])[-1]
    while _LAUNCHER.search(own) and (launched := _FIRST_CLASS.search(name := name.partition(own)[2])):
        own = launched[0]
    return own


def _without_brackets(name: str) -> str:
    for innermost in (
        r"\([^()]*\)",
        r"<[^<>]*>",
        r"\[[^][]*\]",
    ):  # an expression in round ones may hold < and >
        count = 1
        while count:
            name, count = re.subn(innermost, "", name)
    return name


def _demangled(name: str) -> str:
    """Only the name is decoded, since the system's demangler gives up on the types of GPU code."""
    own, end = _mangled_name(name, 3 if name.startswith("_ZN") else 2, is_nested=name.startswith("_ZN"))
    while _LAUNCHER.search(own) and (before := _BEFORE_FIRST_CLASS.match(name, end)):
        launched, end = _mangled_name(name, before.end(), is_nested=True)
        own = launched or own
    return _UNNAMED.sub("", own) or name


def _mangled_name(name: str, at: int, is_nested: bool) -> tuple[str, int]:
    parts: list[str] = []
    while (length := _MANGLED_PART.match(name, at)) and (is_nested or not parts):
        at = length.end() + int(length[1])
        parts.append(name[length.end() : at])
    return "::".join(parts), at
