"""A GPU that we lack: it has a clock, runs behind its host, and knows the truth. It imports nothing of ours.

`timeline` says when work runs, `cuda` offers that as torch.cuda does, `in_torch` puts it there, and
`server` is a small engine on it.
"""

from pathlib import Path

ROOT = Path(__file__).parents[3]


def gpu_double(kind="cuda"):
    """The first lines of a program. Its `gpu` is the double, and `log` writes to gpu.log."""
    return f"""
        import os, sys, torch
        sys.path.append({str(ROOT)!r})
        from tests.support.gpu_double.in_torch import install, log
        gpu = install({kind!r})
    """


def gpu_log(project):
    return (project.path / "gpu.log").read_text().splitlines()
