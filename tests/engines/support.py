"""What the tests of all engines share."""

import functools
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Nothing may leave loopback but the download of the model.
QUIET = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "NO_GCE_CHECK": "true",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


@functools.cache
def engine_env(name):
    """The engine's virtual environment, with this checkout installed in it."""
    done = subprocess.run(
        [ROOT / "scripts/engine-env", name], stdout=subprocess.PIPE, text=True, check=True
    )
    return Path(done.stdout.strip())


def environment(name, **more):
    """For a process of that engine. Start it outside the checkout, which would hide the wheel."""
    # The engine is installed without bytecode, and would be compiled again at every start.
    unwanted = ("PYTHONHASHSEED", "PYTHONPATH", "PYTHONSAFEPATH", "PYTHONDONTWRITEBYTECODE")
    inherited = {k: v for k, v in os.environ.items() if k not in unwanted}
    path = f"{engine_env(name) / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return {**inherited, **QUIET, "PATH": path, **more}
