"""Layer spans, for as long as a piece is recorded."""

from gpuprof_auto.inside.capture.backends.backend import Backend
from gpuprof_auto.inside.spans.layers import layers
from gpuprof_auto.settings.options import Settings


class LayersInPiece(Backend):
    activities = ()

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def start(self) -> None:
        layers.set_recording(self._settings)

    def stop(self, keep: bool) -> None:
        layers.set_recording(None)

    def disown(self) -> None:
        layers.set_recording(None)
