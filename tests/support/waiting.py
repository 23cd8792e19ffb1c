import os
import time

# Seconds after which a wait has failed. An emulated guest is given more.
WAIT_SECONDS = float(os.environ.get("TEST_WAIT_SECONDS", 90))


def eventually(predicate, timeout=WAIT_SECONDS):
    """Polls until the predicate gives something true, and returns that."""
    deadline, pause = time.monotonic() + timeout, 0.001
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"the condition was still false after {timeout} s")
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return value
