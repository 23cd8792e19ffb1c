"""The frame of an SVG plot."""

from collections.abc import Callable, Sequence

WIDTH, HEIGHT = 860, 340
LEFT, RIGHT, TOP, BOTTOM = 64, 824, 14, 286


def across(part: float) -> float:
    return LEFT + part * (RIGHT - LEFT)


def up(part: float) -> float:
    return BOTTOM - part * (BOTTOM - TOP)


def axes(
    ticks: Sequence[tuple[float, str]], x_title: str, y_label: Callable[[float], str], y_title: str
) -> list[str]:
    marks = [f'<text x="{x:.1f}" y="{BOTTOM + 20}">{label}</text>' for x, label in ticks]
    for part in (0, 0.25, 0.5, 0.75, 1):
        y = up(part)
        marks.append(f'<line x1="{LEFT}" x2="{RIGHT}" y1="{y}" y2="{y}"/>')
        marks.append(f'<text class="y" x="{LEFT - 8}" y="{y + 4}">{y_label(part)}</text>')
    marks.append(f'<text x="{across(0.5)}" y="{HEIGHT - 8}">{x_title}</text>')
    marks.append(f'<text transform="translate(12 {up(0.5)}) rotate(-90)">{y_title}</text>')
    return marks


def svg(title: str, marks: Sequence[str]) -> str:
    opening = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">'
    return "\n".join([opening, *marks, "</svg>"])
