import subprocess
from pathlib import Path

from tests.support import WAIT_SECONDS

ROOT = Path(__file__).parents[2]
DEPLOY, TOOLS = ROOT / "deploy", ROOT / ".tools"
PROMTOOL = TOOLS / "prometheus-deb/usr/bin/promtool"


def run(*command, check=True, timeout=WAIT_SECONDS, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done
