"""Log lines: one record a line in logfmt, and a limit on repeats."""

import datetime
import json
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

QUIET_SECONDS = 60
LINES_PER_CALL_SITE = 10

_SYSLOG_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3, "CRITICAL": 2}


@dataclass
class _CallSite:
    """One logging call in the source, or one `kind` of the lines that such a call relays."""

    logger: str
    logged_at: dict[str, float] = field(default_factory=dict)
    suppressed: int = 0


class RateLimit(logging.Filter):
    """Passes each warning or error once a minute, and at most ten a minute from one call site.

    A record below WARNING, such as a recovery, resets its logger's limits, so that the next outage
    is logged at once.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock, self._lock = clock, threading.Lock()
        self._sites: dict[tuple[str, int, str], _CallSite] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        with self._lock:
            if record.levelno < logging.WARNING:
                for site in self._sites.values():
                    if site.logger == record.name:
                        site.logged_at.clear()
                return True
            now, text = self._clock(), record.getMessage() + getattr(record, "subject", "")
            where = record.pathname, record.lineno, getattr(record, "kind", "")
            site = self._sites.setdefault(where, _CallSite(record.name))
            site.logged_at = {
                old: at for old, at in site.logged_at.items() if now - at < QUIET_SECONDS
            }
            if text in site.logged_at or len(site.logged_at) >= LINES_PER_CALL_SITE:
                site.suppressed += 1
                return False
            site.logged_at[text] = now
            record.suppressed, site.suppressed = site.suppressed, 0
            return True


class Logfmt(logging.Formatter):
    """For the journal it omits the time, which the journal adds, and prefixes the priority."""

    def __init__(self, for_journal: bool) -> None:
        super().__init__()
        self._for_journal = for_journal

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "level": record.levelname.lower(),
            "part": record.name.removeprefix("ctxmem."),
            "msg": _quoted(record.getMessage()),
        }
        for name, value in getattr(record, "fields", {}).items():
            fields[name] = _quoted(value) if isinstance(value, str) else str(value)
        if suppressed := getattr(record, "suppressed", 0):
            fields["suppressed"] = str(suppressed)
        if record.exc_info:
            fields["traceback"] = _quoted(self.formatException(record.exc_info))
        line = " ".join(f"{name}={value}" for name, value in fields.items())
        if self._for_journal:
            return f"<{_SYSLOG_PRIORITIES.get(record.levelname, 6)}>{line}"
        moment = datetime.datetime.fromtimestamp(record.created, datetime.timezone.utc)
        return f"time={moment.isoformat(timespec='milliseconds')} {line}"


def _quoted(text: str) -> str:
    """Quotes and escapes text, so that what a client chose cannot end the field or the line."""
    return json.dumps(text, ensure_ascii=not text.isprintable())


def start(for_journal: bool) -> None:
    """Configures logging for a ctxmem process. Not for use inside an engine."""
    handler = logging.StreamHandler()
    handler.setFormatter(Logfmt(for_journal))
    handler.addFilter(RateLimit())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)


def limited(name: str) -> logging.Logger:
    """Returns a rate-limited logger, for per-request errors inside an engine's process."""
    logger = logging.getLogger(name)
    if not logger.filters:
        logger.addFilter(RateLimit())
    return logger
