import math
import urllib.request

import pytest

from ctxmem.tiers.endurance import DAY, Endurance
from ctxmem.tiers.worth import ABOVE_ANY_WORTH, Worth
from tests.support import WAIT_SECONDS
from tests.tiers.inspection import ask, cli
from tests.tiers.support import MIB, put, segments


class Clock:
    now = 1e9

    def __call__(self):
        return self.now


def test_past_the_budget_only_wanted_blocks_are_admitted_and_then_none():
    endurance = Endurance(1000, 2, clock := Clock())
    for written, bar in [(1999, Worth.LIVE), (1, Worth.WANTED), (200, ABOVE_ANY_WORTH)]:
        endurance.charge(written)
        assert endurance.admits_from() == bar
    clock.now += 0.05 * DAY
    assert endurance.admits_from() == Worth.WANTED
    clock.now += 0.06 * DAY
    assert endurance.admits_from() == Worth.LIVE


def test_an_idle_week_saves_one_days_budget():
    endurance = Endurance(1000, 1, clock := Clock())
    clock.now += 7 * DAY
    endurance.charge(1000)
    assert endurance.admits_from() == Worth.WANTED


def test_a_clock_that_is_set_back_does_not_stop_the_refill():
    endurance = Endurance(1000, 1, clock := Clock())
    endurance.charge(1200)
    clock.now -= 365 * DAY
    assert endurance.admits_from() == ABOVE_ANY_WORTH
    clock.now += DAY / 2
    assert endurance.admits_from() == Worth.LIVE


def test_dwpd_settles_on_a_steady_rate_and_fades():
    endurance = Endurance(1440, None, clock := Clock())
    for _ in range(7 * 1440):
        clock.now += 60
        endurance.charge(3)
    assert endurance.admits_from() == Worth.LIVE
    assert endurance.dwpd() == pytest.approx(3, rel=0.01)
    clock.now += DAY
    assert endurance.dwpd() == pytest.approx(3 / math.e, rel=0.01)


def test_the_metrics_count_what_reached_the_drive(rig):
    rig.start().store(100)
    rig.purge(session="nobody")  # ends the open segments, which gives them their true sizes
    written = sum(path.stat().st_size for path in segments(rig.flash))
    (status,) = ask(rig, "status")["nodes"]
    assert status["counters"]["flash_written_bytes_total"] == written
    assert status["flash_dwpd"] == pytest.approx(written / (16 * MIB), rel=0.01)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(status["metrics_url"], timeout=WAIT_SECONDS) as page:
        samples = dict(line.split() for line in page if line.startswith(b"ctxmem_"))
    assert float(samples[b"ctxmem_flash_dwpd"]) == pytest.approx(status["flash_dwpd"], rel=0.01)


def test_a_spent_budget_turns_blocks_away_also_after_a_restart(rig):
    rig.start(dwpd=0.125)
    while rig["flash_written_bytes_total"] < 2.01 * MIB:
        key = put(rig.cache, 1)
        if not rig.client.flush():  # the budget ends at 2 MiB, and then only a wanted block goes
            assert rig.get(key).all()
            rig.at_rest()
    before = rig.start()["flash_blocks"]
    keys = put(rig.cache, 40)
    assert not rig.client.flush()
    assert rig["turned_away_blocks_total"] == rig["unwritten_blocks_total"] == 40
    assert (rig["flash_blocks"], rig["flash_written_bytes_total"]) == (before, 0)
    assert "turned away by the dwpd budget: 40" in cli("status", "--node", rig.node.address).stdout

    # A block that is asked for again may use the overdraft, as long as that lasts.
    assert rig.get(keys[:2]).all()
    assert rig.at_rest()["flash_blocks"] == before + 2
    for key in keys[2:]:
        assert rig.get(key[None]).all()
        rig.at_rest()
    assert rig["flash_blocks"] < before + 15
