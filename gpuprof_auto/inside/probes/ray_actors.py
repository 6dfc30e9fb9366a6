"""Passing our settings to an engine's Ray actors, which inherit from the cluster and not from the program."""

import functools
import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.wrapping.patches import Patch
from gpuprof_auto.inside.wrapping.scope import Function
from gpuprof_auto.settings.options import OPTIONS, Settings
from gpuprof_auto.settings.search_path import with_bootstrap

MODULE = "ray.actor"
_OF_THE_NODE = "${PYTHONPATH}"  # Ray expands it there


def pass_settings_to_actors(
    module: Any, settings: Settings, packages: Collection[str], guard: Guard
) -> Patch:
    """To those whose class is of one of these packages."""
    variables = {
        o.variable: os.environ[o.variable] for o in OPTIONS if os.environ.get(o.variable, "").strip()
    }
    variables |= {"GPUPROF_DIR": str(settings.directory), "GPUPROF_PROFILE_ID": str(settings.profile_id)}

    def more_options(actor_class: Any, runtime_env: Mapping[str, Any] | None) -> dict[str, Any]:
        package = actor_class.__ray_metadata__.modified_class.__module__.partition(".")[0]
        is_wanted = package in packages and sys.modules["ray"].is_initialized()
        return {"runtime_env": _with_variables(runtime_env or {}, variables)} if is_wanted else {}

    def decorate(create: Function) -> Function:
        @functools.wraps(create)
        def create_with_settings(actor_class: Any, /, *args: Any, **options: Any) -> Any:
            options |= guard.call(more_options, actor_class, options.get("runtime_env")) or {}
            return create(actor_class, *args, **options)

        return create_with_settings

    return Patch(module, "ActorClass._remote", decorate)


def _with_variables(runtime_env: Mapping[str, Any], variables: Mapping[str, str]) -> Any:
    """An actor's variable replaces its job's, so the job's search path is carried over."""
    ray, own = sys.modules["ray"], runtime_env.get("env_vars") or {}
    of_job = ray.get_runtime_context().runtime_env.get("env_vars") or {}
    search_path = with_bootstrap({**of_job, **own}.get("PYTHONPATH", _OF_THE_NODE))
    env_vars = {**variables, **own, "PYTHONPATH": search_path}
    return ray.runtime_env.RuntimeEnv(**{**runtime_env, "env_vars": env_vars})
