"""Layer spans, for as long as a piece is recorded."""

from gpuprof_auto.inside.capture.backends.backend import Backend
from gpuprof_auto.inside.spans.layers import LayerSpans
from gpuprof_auto.settings.options import Settings


class LayersInPiece(Backend):
    activities = ()

    def __init__(self, settings: Settings, layers: LayerSpans) -> None:
        self._settings, self._layers = settings, layers

    def start(self) -> None:
        self._layers.set_recording(self._settings)

    def stop(self, keep: bool) -> None:
        self._layers.set_recording(None)

    def disown(self) -> None:
        self._layers.set_recording(None)
