"""What the charts have in common."""

import html
from collections.abc import Sequence
from datetime import datetime
from typing import Any

MOST_ROWS = 24  # so that each can be seen and named

# Red is time lost. The scale starts flat, so that noise does not look like a finding.
_LOSS_SCALE = [[0, "calm"], [0.1, "calm"], [1, "lost"]]


def local_time(unix_ms: float) -> str:
    """Plotly knows no time zones."""
    return datetime.fromtimestamp(unix_ms / 1e3).isoformat(" ", "milliseconds")


def unix_ms_of(time: str) -> float:
    return datetime.fromisoformat(time).timestamp() * 1e3


def as_label(name: str) -> str:
    """Plotly reads some tags in its labels, and does not decode quotes."""
    return html.escape(name, quote=False)


def axis(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **more}


def rows_axis(names: Sequence[str], **more: Any) -> dict[str, Any]:
    """Row n is at y = n, from the top."""
    return {
        "tickvals": list(range(len(names))),
        "ticktext": [as_label(name) for name in names],
        "range": [len(names) - 0.5, -0.5],
        "fixedrange": True,
        "showgrid": False,
        **more,
    }


def height_of_rows(count: int) -> int:
    return 70 + min(max(26 * count, 90), 520)


def heat_of_losses(x: Sequence[Any], shares: Sequence[Sequence[float | None]], most: float) -> dict[str, Any]:
    """`shares` of the time are by row and x, and the colour is full at `most`."""
    return {
        "type": "heatmap",
        "x": x,
        "y": list(range(len(shares))),
        "z": shares,
        "zmin": 0,
        "zmax": most,
        "ygap": 2,
        "colorscale": _LOSS_SCALE,
        "colorbar": {"tickformat": ".2~%", "thickness": 10, "outlinewidth": 0, "nticks": 4, "ypad": 0},
        "hovertemplate": "%{x}: %{z:.2~%} of the time<extra></extra>",
        "hoverongaps": False,
    }
