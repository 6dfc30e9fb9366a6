"""Stand-ins for GPU packages that SGLang imports, but never calls, when it serves on a CPU.

Any name can be imported from one. Calling it raises, so none can take part in making a token.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


def _unusable(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Unusable(f"{owner.__name__}.{name}", (), {})


class _Unusable(type):
    __getattr__ = _unusable

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} is a stand-in that can only be imported")


class _StandIn(ModuleType):
    __getattr__ = _unusable


class _SubmoduleImporter:
    def __init__(self, package):
        self.package = package

    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith(f"{self.package}.") else None

    def create_module(self, spec):
        return _StandIn(spec.name)

    def exec_module(self, module):
        pass


def stand_in_for(package):
    sys.modules[package].__class__ = _StandIn
    sys.modules[package].__path__ = []
    sys.meta_path.append(_SubmoduleImporter(package))
