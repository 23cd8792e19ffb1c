"""When, where and how a report's figures were made."""

import os
import platform
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

import ctxmem
from ctxmem.sizes import format_size
from ctxmem.text import printable


@dataclass(frozen=True)
class Provenance:
    date: str
    command: str
    machine: str  # that ran the command
    versions: list[str]
    hardware: str = ""  # what the figures are about, where that is known

    def facts(self) -> dict[str, str]:
        return {
            "Date": self.date,
            "Hardware": self.hardware or "Not stated; --hardware describes it",
            "Run from": self.machine,
            "Versions": ", ".join(self.versions),
            "Command": self.command,
        }


def provenance(hardware: str | None, other_versions: Sequence[str] = ()) -> Provenance:
    return Provenance(
        date=datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M UTC"),
        command=printable(shlex.join(["ctxmem", *sys.argv[1:]])),
        machine=this_machine(),
        versions=[f"ctxmem {ctxmem.__version__}", *map(printable, other_versions)],
        hardware=printable(hardware or ""),
    )


def this_machine() -> str:
    named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = named[1] if named else platform.machine()  # Arm kernels name no model
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"{len(os.sched_getaffinity(0))} cores of {processor}, {format_size(memory)} of memory, "
        f"Linux {platform.release()}"
    )
