"""The log's audit lines: who has done what, to how many things, and with what outcome."""

import logging

log = logging.getLogger(__name__)


def record(action: str, who: str, what: str, count: int, outcome: str = "ok") -> None:
    fields = {"who": who, "what": what, "count": count, "outcome": outcome}
    # Anyone with a token can cause a refusal, so those are warnings, which are rate-limited.
    level = logging.WARNING if outcome.startswith("refused") else logging.INFO
    log.log(level, "%s", action, extra={"fields": fields, "subject": f"{who} {what}"})
