"""docs/tutorial.md, from the point where vLLM and ctxmem are installed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.support import MODEL, ROOT, environment
from tests.engines.vllm import reader
from tests.engines.vllm.harness import ON_CPU, download

PAGE = ROOT / "docs/tutorial.md"


@pytest.mark.slow
def test_the_commands_print_what_the_page_shows(tmp_path: Path) -> None:
    download(MODEL)
    env = environment("vllm", **ON_CPU, HF_HUB_OFFLINE="1")
    env["PATH"] += f"{os.pathsep}{ROOT / '.tools/etcd/bin'}"
    # The page uses fixed ports. The PID namespace ends whatever a failed step leaves running.
    alone = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
    alone += ["--map-root-user"] if os.getuid() else []
    loopback = ["sh", "-c", 'ip link set lo up && "$@"', "-"]
    command = [*alone, *loopback, sys.executable, "-I", reader.__file__, PAGE]
    subprocess.run(command, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, check=True)


def test_only_the_installation_is_left_out() -> None:
    page = PAGE.read_text()
    assert len(list(reader.steps(page))) == page.count("```sh\n") - 1


def test_the_page_installs_the_tested_vllm() -> None:
    (version,) = re.findall(r"pip install vllm==(\S+)", PAGE.read_text())
    assert f" vllm {version})" in (ROOT / "scripts/engines/vllm").read_text()


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("noise\n\x1b[1m64  of 70\x1b[0m in 12.5 s\r\nthe end\r\n", True),
        ("0 of 70 in 0.5 s\nthe end\n", False),
        ("164 of 70 in 0.5 s\nthe end\n", False),
        ("64 of 70 in 0.5 s\nan error\nthe end\n", False),
        ("64 of 70 in 0.5 s\n", False),
    ],
)
def test_the_reader_ignores_only_looks_and_times(printed: str, expected: bool) -> None:
    assert reader.shows("...\n64 of 70 in 0.5 s\nthe ...\n", printed) == expected
