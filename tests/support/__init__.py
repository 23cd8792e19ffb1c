"""What the test suites share."""

import pytest

pytest.register_assert_rewrite("tests.support.blocks", "tests.support.wire")

from tests.support.blocks import POISON, assert_blocks, contents, new_keys  # noqa: E402
from tests.support.node import NodeProcess  # noqa: E402
from tests.support.ports import free_port  # noqa: E402
from tests.support.processes import run_cli, run_python, start_cli  # noqa: E402
from tests.support.waiting import WAIT_SECONDS, eventually  # noqa: E402

__all__ = [
    "POISON",
    "WAIT_SECONDS",
    "NodeProcess",
    "assert_blocks",
    "contents",
    "eventually",
    "free_port",
    "new_keys",
    "run_cli",
    "run_python",
    "start_cli",
]
