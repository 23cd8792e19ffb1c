"""A report as one HTML file, with no script and nothing to fetch."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ctxmem.text import printable
from ctxmem.workload.tables import Table

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5b6575; --rule: #d9dee6; --page: #fff; }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6e9ef; --soft: #9aa4b5; --rule: #343c4a; --page: #151922; }
}
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--page);
  max-width: 860px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; line-height: 1.3; } h2 { font-size: 1.15rem; margin: 2.2rem 0 0.4rem; }
.note, .legend { color: var(--soft); font-size: 0.88rem; margin: 0.4rem 0; }
.tables { display: grid; gap: 1.6rem 3rem; margin-top: 1.6rem;
  grid-template-columns: repeat(auto-fit, minmax(min(340px, 100%), 1fr)); }
section { overflow-x: auto; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0.2rem 1.2rem;
  font-size: 0.88rem; }
dt { color: var(--soft); } dd { margin: 0; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { border-bottom: 1px solid var(--rule); padding: 0.25rem 0 0.25rem 0.8rem;
  text-align: right; overflow-wrap: normal; }
th:first-child, td:first-child { padding-left: 0; text-align: left; overflow-wrap: anywhere;
  min-width: 5.6rem; white-space: normal; }
td { white-space: nowrap; }
svg text { fill: var(--soft); font-size: 13px; text-anchor: middle; }
svg text.y { text-anchor: end; } svg line { stroke: var(--rule); }
polyline { fill: none; stroke: var(--colour); stroke-width: 2.5; }
polyline.optimum { stroke-dasharray: 6 5; } circle, rect { fill: var(--colour); }
circle.run { fill: none; stroke: var(--ink); stroke-width: 2; }
.legend span { margin-right: 1.2rem; white-space: nowrap; }
.legend span::before { content: "\\25A0\\A0"; color: var(--colour); }
.legend .run::before { content: "\\25EF\\A0"; color: var(--ink); }
.adaptive, .dram { --colour: #2b7bd6; } .lru, .flash { --colour: #e08a1e; }
.hbm { --colour: #1b9e77; } .optimum { --colour: var(--soft); } .missed { --colour: var(--rule); }
@media (max-width: 560px) {
  h1 { font-size: 1.25rem; } table { font-size: 0.8rem; } th, td { padding-left: 0.4rem; }
  body svg text { font-size: 25px; } polyline { stroke-width: 4; }
}
"""


def escape(text: str) -> str:
    return html.escape(printable(text))


@dataclass(frozen=True)
class Page:
    """All but `figures` is plain text."""

    command: str
    conclusion: str
    paragraphs: Sequence[str]
    tables: Sequence[Table]
    figures: Sequence[str]
    facts: Mapping[str, Mapping[str, str]]  # by heading and by name

    def html(self) -> str:
        parts = [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>ctxmem {self.command}</title>",
            f"<style>{_STYLE}</style>",
            f"<h1>{escape(self.conclusion)}</h1>",
            *(f"<p>{escape(paragraph)}</p>" for paragraph in self.paragraphs),
            '<div class="tables">',
            *map(table_markup, self.tables),
            "</div>",
            *self.figures,
        ]
        for heading, facts in self.facts.items():
            entries = (f"<dt>{escape(k)}</dt><dd>{escape(v)}</dd>" for k, v in facts.items())
            parts += [f"<h2>{escape(heading)}</h2>", "<dl>", *entries, "</dl>"]
        return "\n".join([*parts, "</html>\n"])


def table_markup(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = "\n".join([row("th", table.headings), *(row("td", cells) for cells in table.rows)])
    note = f'<p class="note">{escape(table.note)}</p>' if table.note else ""
    return f"<section><table>\n{rows}\n</table>{note}</section>"


def legend(labels: Mapping[str, str]) -> str:
    keys = "".join(f'<span class="{name}">{label}</span> ' for name, label in labels.items())
    return f'<p class="legend">{keys}</p>'
