from importlib import import_module

from import_only import stand_in_for

__version__ = "0.28.0"  # Transformers parses it
stand_in_for(__name__)
# The one function that SGLang calls, as it imports.
import_module("torchvision.transforms.v2.functional._geometry")._do_native_uint8_resize_on_cpu = lambda _: (
    False
)
