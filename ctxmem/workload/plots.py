"""The frame of an SVG plot."""

from collections.abc import Callable, Sequence

# The margins and the gap between labels leave room for the larger type of a narrow page.
WIDTH, HEIGHT = 860, 380
LEFT, RIGHT, TOP, BOTTOM = 104, 810, 18, 308
_LEAST_TICK_GAP = 110


def across(part: float) -> float:
    return LEFT + part * (RIGHT - LEFT)


def up(part: float) -> float:
    return BOTTOM - part * (BOTTOM - TOP)


def axes(
    ticks: Sequence[tuple[float, str]], x_title: str, y_label: Callable[[float], str], y_title: str
) -> list[str]:
    """Draws the frame. Ticks come from left to right, and one too near the last is left out."""
    marks, free_from = [], 0.0
    for x, label in ticks:
        if x >= free_from:
            marks.append(f'<text x="{x:.1f}" y="{BOTTOM + 28}">{label}</text>')
            free_from = x + _LEAST_TICK_GAP
    for part in (0, 0.25, 0.5, 0.75, 1):
        y = up(part)
        marks.append(f'<line x1="{LEFT}" x2="{RIGHT}" y1="{y}" y2="{y}"/>')
        marks.append(f'<text class="y" x="{LEFT - 8}" y="{y + 4}">{y_label(part)}</text>')
    marks.append(f'<text x="{across(0.5)}" y="{HEIGHT - 8}">{x_title}</text>')
    marks.append(f'<text transform="translate(20 {up(0.5)}) rotate(-90)">{y_title}</text>')
    return marks


def svg(title: str, marks: Sequence[str]) -> str:
    opening = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">'
    return "\n".join([opening, *marks, "</svg>"])
