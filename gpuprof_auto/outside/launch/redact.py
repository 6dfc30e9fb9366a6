"""The command as run.json records it. Any argument may be a key or a prompt, so few are kept."""

import os
import re
from collections.abc import Sequence

HIDDEN = "***"

# Words such as fp8, a2a and w8a8. A key that begins with dashes has capitals, or more digits than these.
_WORD = r"(?:[a-z]{1,20}(?:\d{1,3}(?:[a-z]{1,3}\d?)?)?|\d{1,3}[a-z]{0,3})"
_FLAG = re.compile(rf"--(?=[a-z]){_WORD}(?:[-_.]{_WORD})*|-[A-Za-z]{{1,2}}", re.ASCII)
_OTHER_NAME = re.compile(r"-[\w.-]+|[A-Za-z_-]+[:=]?")  # --apiKey 1234, or password 1234
_NUMBER = re.compile(r"\d{1,7}(\.\d{1,7})?")
_NAME = re.compile(r"[\w./+][\w./+-]{0,199}")
_SUBCOMMANDS = ("run", "serve", "bench", "launch", "exec")
_HARMLESS_FLAG = re.compile(
    r"^-m$|(model|path|backend|dtype|device|format|quantization|algorithm|mode|policy)$"
)

_TEXT = re.compile(r"prompt(?!s)|text(?!-len)|message|query")
_CREDENTIAL = re.compile(
    r"key|token(?!s|izer)|secret|pass|auth|cred|bearer|cookie|header|licen[cs]e|webhook|signature"
    r"|(api|access|hf)-tokens|\b(pwd?|otp|jwt|dsn|salt)\b|\bpin$"
)
# argparse takes any beginning of these for the whole.
_CREDENTIAL_NAMES = (
    "access-token",
    "admin-api-key",
    "api-key",
    "api-keys",
    "api-token",
    "apikey",
    "auth-token",
    "client-secret",
    "hf-token",
    "key",
    "password",
    "secret",
    "token",
)
_ABBREVIATED = re.compile(r"-(api(-k)?|ke|tok?|toke|pas?|sec?|secre?)$")
_SHORT_CREDENTIAL = re.compile(r"-([akpst]|ak)", re.IGNORECASE)
_SWITCH = re.compile(r"--(no|enable|disable|skip)[-_]")
_WORDS_OF_OPTIONS = frozenset(
    """
    algorithm backend batch cache config context cuda decode device dir disable dist dp dtype eager enable ep
    format fraction gpu graph host len length level log lora max mem memory min mode model no num parallel
    parser path policy port pp prefill quantization rank remote seed size skip speculative template timeout
    tokenizer tokens tp workers
    """.split()  # noqa: SIM905
)


def redact_command(command: Sequence[str]) -> list[str]:
    """Keeps the program, flags, numbers, existing paths and the values of flags known to be harmless."""
    kept = [command[0]]
    owner, values_seen = "", 0  # the flag, or other name, whose value the next argument may be
    for argument in command[1:]:
        name, has_value, value = argument.partition("=")
        if _FLAG.fullmatch(name) and not _may_be_a_value(name, owner, values_seen):
            kept.append(f"{name}={_value(name, value)}" if has_value else name)
            owner, values_seen = name, int(bool(has_value))
        else:
            kept.append(_value(owner, argument))
            values_seen += 1
            is_a_name = kept[-1] == HIDDEN and _OTHER_NAME.fullmatch(argument) and _is_secret(name)
            if is_a_name and not _is_credential(owner):
                owner, values_seen = name, 0
        if values_seen and not _is_secret(owner):  # --api-key may take several
            owner = ""
    return kept


def _may_be_a_value(flag: str, owner: str, values_seen: int) -> bool:
    """click and many hand-written parsers take whatever follows a flag, dashes and all."""
    if _is_secret(owner) and not values_seen and not _SWITCH.match(owner):
        return True
    words = _spelling(flag)
    is_known = words in _CREDENTIAL_NAMES or not _WORDS_OF_OPTIONS.isdisjoint(words.split("-"))
    follows_short_form = _SHORT_CREDENTIAL.fullmatch(owner) and flag.startswith("--")
    return bool(_is_credential(owner) or follows_short_form) and not is_known


def _value(owner: str, value: str) -> str:
    is_path = os.path.exists(value)  # noqa: PTH110 - Path.exists raises for a name that is too long
    if _is_secret(owner):
        is_harmless = False
    elif _SHORT_CREDENTIAL.fullmatch(owner):  # or a switch, as in python -s serve.py
        is_harmless = is_path
    else:
        is_plain = _NUMBER.fullmatch(value) or (_HARMLESS_FLAG.search(owner) and _NAME.fullmatch(value))
        is_harmless = is_path or bool(is_plain) or value in _SUBCOMMANDS
    return value if is_harmless else HIDDEN


def _is_secret(name: str) -> bool:
    return _is_credential(name) or bool(_TEXT.search(_spelling(name)))


def _is_credential(name: str) -> bool:
    words = _spelling(name)
    is_a_beginning = name.startswith("--") and any(whole.startswith(words) for whole in _CREDENTIAL_NAMES)
    return bool(words) and (is_a_beginning or bool(_CREDENTIAL.search(words) or _ABBREVIATED.search(words)))


def _spelling(name: str) -> str:
    return re.sub("[_.]", "-", name.lower()).lstrip("-")
