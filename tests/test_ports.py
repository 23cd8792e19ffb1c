"""The ports that tests give to servers. A clash fails an unrelated test, and only now and then."""

from pathlib import Path

from tests.support import free_port, run_python

ROOT = Path(__file__).parents[1]


def test_no_two_processes_get_the_same():
    ours = [free_port() for _ in range(150)]
    program = "from tests.support import free_port; print(*(free_port() for _ in range(150)))"
    theirs = map(int, run_python("-c", program, env={"PYTHONPATH": str(ROOT)}).stdout.split())
    assert len({port + offset for port in (*ours, *theirs) for offset in range(3)}) == 900
