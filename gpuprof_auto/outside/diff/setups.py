"""The versions, arguments and settings in which two runs differ."""

from dataclasses import dataclass

from gpuprof_auto.outside.evidence.sources import Sources

_OF_EACH_RUN = ("GPUPROF_DIR", "GPUPROF_PROFILE_ID")


@dataclass(frozen=True)
class Difference:
    name: str
    old: str | None
    new: str | None


def compare_setups(old: Sources, new: Sources) -> list[Difference]:
    both_have_them = all(run.manifest.engine_settings for own in (old, new) for run in own.runs[:1])
    before, after = _setup(old, both_have_them), _setup(new, both_have_them)
    names = [*before | after] if old.runs and new.runs else ["ranks"]
    return [Difference(n, before.get(n), after.get(n)) for n in names if before.get(n) != after.get(n)]


def _setup(sources: Sources, with_engine: bool) -> dict[str, str]:
    setup = {"ranks": str(len(sources.ranks))}
    for manifest in (run.manifest for run in sources.runs[:1]):
        setup |= manifest.versions | {name: version for name, version in manifest.engines.items() if version}
        setup |= manifest.engine_settings if with_engine else {}
        setup |= _arguments(manifest.command or [])
        setup |= {name: value for name, value in manifest.settings.items() if name not in _OF_EACH_RUN}
    return setup


def _arguments(command: list[str]) -> dict[str, str]:
    """By flag, so that their order does not count."""
    values: dict[str, list[str]] = {(flag := "command"): []}
    for word in command:
        if word.startswith("--"):
            flag, _, word = word.partition("=")
        values.setdefault(flag, []).extend([word] if word and word != flag else [])
    return {flag: " ".join(words) or "(given)" for flag, words in values.items()}
