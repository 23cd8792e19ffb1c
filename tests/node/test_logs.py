import io
import json
import logging
import re

import pytest

from ctxmem.logs import LINES_PER_CALL_SITE, QUIET_SECONDS, Logfmt, RateLimit
from tests.support import eventually
from tests.support.wire import Wire


class Log:
    def __init__(self, for_journal=False):
        self.now, self._text = 0.0, io.StringIO()
        handler = logging.StreamHandler(self._text)
        handler.setFormatter(Logfmt(for_journal))
        handler.addFilter(RateLimit(lambda: self.now))
        self.logger = logging.Logger("ctxmem.part")
        self.logger.addHandler(handler)

    def warn(self, text):
        self.logger.warning("%s", text)

    @property
    def lines(self):
        return self._text.getvalue().splitlines()


def test_a_repeat_is_one_line_a_minute_with_its_count():
    log = Log()
    for _ in range(1000):
        log.warn("down")
    log.now += QUIET_SECONDS
    log.warn("down")
    first, second = (line.partition(" ")[2] for line in log.lines)
    assert first == 'level=warning part=part msg="down"'
    assert second == f"{first} suppressed=999"


def test_a_text_that_varies_is_bounded_too():
    log = Log()
    for key in range(1000):
        log.warn(f"lost {key}")
    log.logger.warning("from another place")
    assert len(log.lines) == LINES_PER_CALL_SITE + 1


def test_a_second_outage_is_told_at_once():
    log = Log()
    for _ in range(2):
        log.warn("down")
        log.logger.info("back")
    assert len(log.lines) == 4


@pytest.mark.parametrize(
    "text", ['a" level=error', "a\n<2>b", "\x1b[2J", "a\u2028b", "é", "\udc80"]
)
def test_text_stays_in_its_field(text):
    log = Log(for_journal=True)
    log.warn(text)
    (line,) = log.lines
    assert line.isprintable()
    assert json.loads(line.removeprefix("<4>level=warning part=part msg=")) == text


def test_a_traceback_is_one_line():
    log = Log()
    log.logger.error("died", exc_info=ValueError("why"))
    (line,) = log.lines
    assert line.endswith('msg="died" traceback="ValueError: why"')


def test_a_flood_of_bad_clients_is_one_line(node):
    for refused in range(1, 3):  # the node collects its log once a second
        for _ in range(50):
            with Wire(node.address) as peer:
                peer.send(b"GET / HTTP/1.1\r\n\r\n")
                peer.drain()
        eventually(lambda: "refused a client" in node.log())
        assert node.counters()["protocol_errors_total"] == 50 * refused
    assert node.terminate() == 0
    assert node.log().count("refused a client") == 1
    line = r'time=\S+ level=\w+ part=[\w.]+ msg=".*"'
    assert all(re.fullmatch(line, one) for one in node.log().splitlines())
