import threading
import traceback

import pytest

from tests.tiers.support import Rig


@pytest.fixture(autouse=True)
def threads_survive(monkeypatch):
    """A node whose background thread has died can look healthy for a long time."""
    deaths = []
    monkeypatch.setattr(threading, "excepthook", deaths.append)
    yield
    reports = ["".join(traceback.format_exception(death.exc_value)) for death in deaths]
    assert not reports, "a thread died:\n" + "\n".join(reports)


@pytest.fixture
def rig(tmp_path, monkeypatch, threads_survive):
    """A node in this process, not yet started, that looks into errors without delay."""
    monkeypatch.setattr("ctxmem.tiers.volume_manager.PAUSE_SECONDS", 0.02)
    rig = Rig(tmp_path)
    yield rig
    rig.stop()
