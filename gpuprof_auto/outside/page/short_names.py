"""Short names for kernels that still tell them apart."""

import re
from collections.abc import Iterable

from gpuprof_auto.outside.groups import group_by
from gpuprof_auto.outside.traces.kernel_names import own_name

_LONGEST, _LONGEST_HINT, _MOST_HINTS = 48, 36, 3
_NAMESPACE = re.compile(r"^(?!aten::)(\w+::)+(?=\w+$)")
_TENSILE = re.compile(r"^Cijk_A[a-z]+_B[a-z]+_([^_]+)_.*?(MT\d+x\d+x\d+).*")  # AMD's matmuls: types and tile
_IDENTIFIER = re.compile(r"\w+")
_PIECE = re.compile(r"[^\W_]+")
_MANGLED_PIECE = re.compile(r"[A-Za-z_]+|\d+")
_SAYS_NOTHING = {
    *(
        "void",
        "const",
        "native",
        "detail",
        "anonymous",
        "namespace",
        "unnamed",
        "operator",
        "lambda",
        "array",
        "Array",
    ),
    *("TensorIteratorBase", "TensorIterator", "gpu_kernel_impl", "gpu_kernel_impl_nocast"),
}


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Kernels of one name get the first of their types or settings that differ."""
    found = {}
    for alike in group_by(dict.fromkeys(names), _stem):
        is_cut = len({own_name(name) for name in alike}) > 1
        hints = _hints({name: _words(name, is_cut) for name in alike}, _MOST_HINTS)
        for same in group_by(alike, hints.__getitem__):
            for count, name in enumerate(same, 1):
                hint = f" ({', '.join(hints[name])})" if hints[name] else ""
                found[name] = _stem(name) + hint + (f" #{count}" if len(same) > 1 else "")
    return found


def _stem(name: str) -> str:
    return _cut(_TENSILE.sub(r"Cijk \1 \2", _NAMESPACE.sub("", own_name(name))), _LONGEST)


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _words(name: str, is_cut: bool) -> list[str]:
    pattern = _MANGLED_PIECE if name.startswith("_Z") else _PIECE if is_cut else _IDENTIFIER
    return [word for word in pattern.findall(name) if word not in _SAYS_NOTHING]


def _hints(words: dict[str, list[str]], most: int) -> dict[str, tuple[str, ...]]:
    if len(words) == 1 or not most:
        return dict.fromkeys(words, ())
    common = set.intersection(*map(set, words.values()))
    differs_at = next(
        (n for n, at in enumerate(zip(*words.values(), strict=False)) if len(set(at)) > 1), None
    )

    def hint(name: str) -> str:
        """A word says more than a size does."""
        rare = [word for word in words[name] if word not in common]
        by_place = [] if differs_at is None else [words[name][differs_at]]
        return next(
            iter([word for word in rare if len(word) > 3 and not word.isdigit()] + rare + by_place), ""
        )

    found: dict[str, tuple[str, ...]] = {}
    for alike in group_by(words, hint):
        first = (_cut(word, _LONGEST_HINT),) if (word := hint(alike[0])) else ()
        found |= {name: first + more for name, more in _hints({n: words[n] for n in alike}, most - 1).items()}
    return found
