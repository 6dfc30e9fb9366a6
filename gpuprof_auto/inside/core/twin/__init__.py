"""The core in Python. Its docstrings hold for the native core too."""

from gpuprof_auto.inside.core.twin.faults import guard, has_faulted, uninstall_sigbus, write
from gpuprof_auto.inside.core.twin.progress import (
    Progress,
    attach_recorder,
    begin_step,
    end_step,
    step_returns,
)
from gpuprof_auto.inside.core.twin.rings import (
    log_idleness,
    log_record,
    log_span,
    on_gc,
    start_log,
    wait_for_message_or_overrun,
)
from gpuprof_auto.inside.core.twin.scopes import Entered, Scope, enter, holds, set_condition, watch_torch
from gpuprof_auto.inside.core.twin.shield import after_shield, call_on_main_thread, is_shielded, shielded
from gpuprof_auto.inside.core.twin.steps import Step, clear_tally, use_tally

__all__ = [
    "Entered",
    "Progress",
    "Scope",
    "Step",
    "after_shield",
    "attach_recorder",
    "begin_step",
    "call_on_main_thread",
    "clear_tally",
    "end_step",
    "enter",
    "guard",
    "has_faulted",
    "holds",
    "is_shielded",
    "log_idleness",
    "log_record",
    "log_span",
    "on_gc",
    "set_condition",
    "shielded",
    "start_log",
    "step_returns",
    "uninstall_sigbus",
    "use_tally",
    "wait_for_message_or_overrun",
    "watch_torch",
    "write",
]
