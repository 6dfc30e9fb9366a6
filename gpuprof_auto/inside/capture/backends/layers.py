"""Layer spans, for as long as a piece is recorded."""

from gpuprof_auto.inside.capture.backends.backend import Backend
from gpuprof_auto.inside.spans.layers import layers


class LayersInPiece(Backend):
    activities = ()

    def start(self) -> None:
        layers.set_recording(True)

    def stop(self, keep: bool) -> None:
        layers.set_recording(False)

    def disown(self) -> None:
        layers.set_recording(False)
