"""A chart of horizontal bars, as an SVG file for the manual."""

from __future__ import annotations

from collections.abc import Mapping
from html import escape

_WIDTH, _LABELS, _LONGEST_BAR, _ROW = 760, 270, 420, 26
_STYLE = "<style>text { fill: #7a8494; font: 14px sans-serif; }</style>"
_OURS, _OTHERS = "#2b7bd6", "#8a93a3"


def bar_chart(title: str, values: Mapping[str, float]) -> str:
    scale, marks = _LONGEST_BAR / max(values.values()), []
    for row, (label, value) in enumerate(values.items(), 1):
        y, length = row * _ROW + 8, value * scale
        colour = _OURS if label.startswith("ctxmem") else _OTHERS
        marks += [
            f'<text x="{_LABELS - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{_LABELS}" y="{y}" width="{length:.0f}" height="18" fill="{colour}"/>',
            f'<text x="{_LABELS + length + 6:.0f}" y="{y + 14}">{value:.1f}</text>',
        ]
    height = (len(values) + 1) * _ROW + 12
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img">',
            _STYLE,
            f'<text x="{_LABELS}" y="18">{escape(title)}</text>',
            *marks,
            "</svg>\n",
        ]
    )
