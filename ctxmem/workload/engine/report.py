"""Runs side by side: as text, as a table and as a page. Each is compared with the first."""

from collections.abc import Callable, Sequence

from ctxmem.workload.engine.chart import waits_chart
from ctxmem.workload.engine.runs import Run
from ctxmem.workload.pages import Page
from ctxmem.workload.replay.summary import RESUMED_AFTER_SECONDS
from ctxmem.workload.tables import Table, duration, number, percent

_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "ttft_mean_seconds": ("Time to first token, mean", duration),
    "ttft_p50_seconds": ("p50", duration),
    "ttft_p90_seconds": ("p90", duration),
    "ttft_p99_seconds": ("p99", duration),
    "worst_resumed_ttft_seconds": ("Worst resumed turn", duration),
    "output_tokens_per_s": ("Output tokens/s", number),
    "total_tokens_per_s": ("Total tokens/s", number),
    "recomputed_share": ("Prompt tokens recomputed", percent),
    "floor_share": ("Least possible recompute", percent),
    "cost_per_million_tokens": ("Cost per million tokens", number),
}


def ratios(run: Run, base: Run) -> dict[str, float]:
    """Returns `run`'s figures over `base`'s, or nothing unless both completed the same work."""
    if not (run.whole and base.whole and _same_work(run, base)):
        return {}
    ours, theirs = vars(run.summary), vars(base.summary)
    known = [name for name in _ROWS if ours[name] is not None and theirs[name]]
    return {name: ours[name] / theirs[name] for name in known if name != "floor_share"}


def introduction(runs: Sequence[Run]) -> list[str]:
    """The first paragraph is the conclusion, in one sentence."""
    paragraphs = [_describe_one(runs[0]) if len(runs) == 1 else _describe_best(runs)]
    for run in runs:
        work = (
            f'{run.planned_requests:,} requests of {run.source} to the model "{run.model}", with '
            f"lengths at {run.length_scale:g} and pauses at {1 / run.time_scale:.3g} of the trace's"
        )
        if run is runs[0]:
            paragraphs.append(f"Measured on a running engine: {work}.")
        elif not _same_work(run, runs[0]):
            paragraphs.append(f"{run.label} did other work, so it has no ratios: {work}.")
    return paragraphs + [f"{run.label}: {caveat}" for run in runs for caveat in _caveats(run)]


def _describe_one(run: Run) -> str:
    summary = run.summary
    sentence = f"The engine answered {summary.answered:,} of {run.planned_requests:,} requests"
    if summary.ttft_mean_seconds is not None:
        sentence += f", with the first token after {duration(summary.ttft_mean_seconds)} on average"
    if summary.recomputed_share is not None:
        sentence += f", and recomputed {summary.recomputed_share:.1%} of the prompts' tokens"
    return f"{sentence}."


def _describe_best(runs: Sequence[Run]) -> str:
    """Describes the later run with the earliest first token, also if the first run beats it."""
    base, wait = runs[0], "ttft_mean_seconds"
    rivals = [(change, run) for run in runs[1:] if wait in (change := ratios(run, base))]
    if not rivals:
        return f"No run can be compared with {base.label}, since they did not finish the same work."
    change, best = min(rivals, key=lambda rival: rival[0][wait])
    clauses = [
        f"waits {change[wait]:.2f}x as long for the first token",
        f"serves {change['total_tokens_per_s']:.2f}x the tokens a second",
    ]
    if "recomputed_share" in change:
        ours, theirs = best.summary.recomputed_share, base.summary.recomputed_share
        clauses.append(f"recomputes {ours:.0%} of the prompts in place of {theirs:.0%}")
    subject = f'"{best.label}"' + (" does best: it" if len(rivals) > 1 else "")
    gains = f"{', '.join(clauses[:-1])} and {clauses[-1]}"
    return f'Against "{base.label}", {subject} {gains}.'


def table(runs: Sequence[Run]) -> Table:
    summaries, changes = [run.summary for run in runs], [ratios(run, runs[0]) for run in runs]
    rows = [
        ["Requests answered", *(f"{summary.answered:,}" for summary in summaries)],
        ["Time taken", *(duration(run.wall_seconds) for run in runs)],
    ]
    for name, (title, show) in _ROWS.items():
        values = [getattr(summary, name) for summary in summaries]
        cells = ["-" if value is None else show(value) for value in values]
        for column, change in enumerate(changes[1:], 1):
            cells[column] += f" ({change[name]:.2f}x)" if name in change else ""
        rows.append([title, *cells])
    note = (
        f"A resumed turn comes {RESUMED_AFTER_SECONDS} s or more after its session's previous one, "
        "in the trace. The least possible is what a cache without limit would recompute, "
        f"in pages of {runs[0].page_tokens} tokens."
    )
    return Table(["", *(run.label for run in runs)], rows, note)


def render(runs: Sequence[Run]) -> str:
    conclusion, *paragraphs = introduction(runs)
    plot = ["<h2>Time to first token</h2>", waits_chart(runs)]
    command = "replay" if len(runs) == 1 else "compare"
    return Page(command, conclusion, paragraphs, [table(runs)], plot, _facts(runs)).html()


def _facts(runs: Sequence[Run]) -> dict[str, dict[str, str]]:
    """Gives what all runs have in common once, and the rest under each run's label."""
    unknown = {"Date": "Not saved by the release that made this run"}
    each = {run.label: run.provenance.facts() if run.provenance else unknown for run in runs}
    first = next(iter(each.values()))
    common = {k: v for k, v in first.items() if all(one.get(k) == v for one in each.values())}
    sections = {"How this was made": common}
    for label, facts in each.items():
        sections[f'The run "{label}"'] = {k: facts[k] for k in facts if k not in common}
    return {heading: facts for heading, facts in sections.items() if facts}


def _same_work(run: Run, other: Run) -> bool:
    return (run.workload, run.time_scale) == (other.workload, other.time_scale)


def _caveats(run: Run) -> list[str]:
    summary, caveats = run.summary, []
    if len(run.answers) < run.planned_requests:
        caveats.append(f"it was cut short after {len(run.answers):,} requests.")
    for outcome, count in summary.failures.items():
        cause = next(one.cause for one in run.answers if one.outcome == outcome)
        caveats.append(f"{count:,} requests count as endless waits, {outcome}: {cause}")
    if summary.answered and summary.recomputed_share is None:
        caveats.append(
            "the engine reports no cached tokens. Start vLLM with "
            "--enable-prompt-tokens-details, or SGLang with --enable-cache-report."
        )
    elif summary.floor_share and (summary.recomputed_share or 0) < 0.9 * summary.floor_share:
        caveats.append("it recomputed too little, so a cache was warm. Give another --seed.")
    return caveats
