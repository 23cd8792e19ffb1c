"""The cases. Each is run as this module's main, in isolation."""

from __future__ import annotations

import subprocess
from pathlib import Path

from bench import isolation
from bench.scale import clients, conversations, listings, policy, restart
from ctxmem.workload.speed import Stats

IN_PROCESS = ("turns", "lookups", "holds")
DAEMON = {
    "listings": listings.measure,
    "clients": clients.measure,
    "policy": policy.measure,
    "restart": restart.measure,
}
CASES = (*IN_PROCESS, *DAEMON, "conversations")


def run_case(case: str, program: str, blocks: str, tokens: str, directory: str) -> Stats:
    if case == "conversations":
        return conversations.measure(int(tokens), Path(directory))
    if case in DAEMON:
        return DAEMON[case]()
    arguments = [program, case, blocks] if case == "holds" else [program, case]
    lines = subprocess.check_output(arguments, text=True).splitlines()
    return {name: float(value) for name, value in map(str.split, lines)}


if __name__ == "__main__":
    isolation.child_main(run_case)
