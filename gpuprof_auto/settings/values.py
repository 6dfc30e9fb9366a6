"""Parsers for the plain values of options. Each raises InputError with the accepted forms."""

import re
from collections.abc import Sequence

from gpuprof_auto.errors import InputError

_TRUE = ("1", "true", "yes", "y", "on")
_FALSE = ("0", "false", "no", "n", "off")
_MAX_RANK = 1_000_000


def parse_bool(text: str) -> bool:
    word = text.strip().lower()
    if word not in _TRUE + _FALSE:
        raise InputError("expected 1/0, true/false, yes/no, y/n or on/off")
    return word in _TRUE


def split_list(text: str) -> list[str]:
    """Split at commas or spaces. Spaces around `:`, `=` and `-` belong to one item."""
    return re.sub(r" ?([:=-]) ?", r"\1", " ".join(text.split())).replace(",", " ").split()


def parse_choices(text: str, choices: Sequence[str]) -> frozenset[str]:
    by_lower_case = {choice.lower(): choice for choice in choices}
    words = split_list(text.lower())
    if not words or not by_lower_case.keys() >= set(words):
        raise InputError(f"expected a list of {', '.join(choices)}")
    return frozenset(by_lower_case[word] for word in words)


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise InputError("expected a size such as 500MB, 10GB or 2GiB")
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " "))


def parse_ranks(text: str) -> frozenset[int] | None:
    """The ranks named, or None for all."""
    if text.strip().lower() == "all":
        return None
    ranks: set[int] = set()
    for item in split_list(text) or [""]:
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", item)
        if not match or not int(match[1]) <= (last := int(match[2] or match[1])) <= _MAX_RANK:
            raise InputError(f"expected all, or ranks and rising ranges up to {_MAX_RANK}, such as 0,4-7")
        ranks.update(range(int(match[1]), last + 1))
    return frozenset(ranks)


def parse_name_part(text: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,63}", text.strip(), re.ASCII):
        raise InputError("it goes into file names: expected up to 64 of A-Z, a-z, 0-9 and _ . + -")
    return text.strip()


def parse_depth(text: str) -> int:
    if not re.fullmatch(r"\d{1,3}", text.strip()):
        raise InputError("expected a whole number, such as 3 for model.layers.0")
    return int(text)
