"""A cluster on this machine: etcd, an S3 server, three nodes, Prometheus and two tenants' traffic.

One supervisor owns every process, and holds a lock on its file for as long as it lives.
"""

import argparse
import fcntl
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from tests.support import s3

ROOT = Path(__file__).parents[1]
CTXMEM = (sys.executable, "-m", "ctxmem")
HOST = "127.0.0.1"
TENANTS = ("alpha", "beta")
# Offsets from the first port. A node takes three ports, and etcd two.
NODE_PORTS, ETCD_PORT, PROMETHEUS_PORT = (0, 10, 20), 30, 40
STOP_SECONDS = 60
REPLAY = "--generate --sessions 12 --lanes 6 --time-scale 10 --block-bytes 32KiB"


class Cluster:
    def __init__(self, directory: Path, port: int, stack: ExitStack) -> None:
        self._directory, self._port, self._stack = directory, port, stack
        self._trial = directory / "trial"
        self._nodes = [f"{HOST}:{port + offset}" for offset in NODE_PORTS]

    def start(self) -> None:
        for offset in (*NODE_PORTS, ETCD_PORT, PROMETHEUS_PORT):
            for port in range(self._port + offset, self._port + offset + 3):
                # Fail if the port is taken, or another server could be mistaken for ours.
                socket.create_server((HOST, port)).close()
        settings = ["--nodes", ",".join(self._nodes), "--tenants", ",".join(TENANTS)]
        settings += ["--etcd", f"{HOST}:{self._port + ETCD_PORT}"]
        subprocess.run([*CTXMEM, "init", self._trial, *settings], check=True, stdout=sys.stderr)
        self._run(
            "etcd", ROOT / ".tools/etcd/bin/etcd", "--config-file", self._trial / "etcd/etcd.yaml"
        )
        print("Starting etcd and the S3 server", flush=True)
        (self._directory / "s3").mkdir()
        bucket = self._stack.enter_context(s3.S3Server(self._directory / "s3"))
        print("Starting three nodes", flush=True)
        for number in range(1, len(self._nodes) + 1):
            self._start_node(f"node{number}", bucket.port)
        self._start_prometheus()

    def keep_traffic_going(self) -> None:
        """Keeps one replay running for each tenant, until a signal ends the process."""
        running: dict[str, subprocess.Popen[bytes]] = {}
        for seed in range(sys.maxsize):
            while not (idle := [t for t in TENANTS if t not in running or running[t].poll() == 0]):
                signal.sigtimedwait([signal.SIGCHLD], 1)
            settings = shlex.quote(str(self._trial / f"tenants/{idle[0]}.env"))
            replay = f". {settings} && exec {shlex.join(CTXMEM)} replay {REPLAY} --seed {seed}"
            running[idle[0]] = self._run(f"replay-{idle[0]}", "sh", "-c", replay)

    def describe(self) -> str:
        trial = shlex.quote(str(self._trial))
        return (
            f"\nThree nodes with TLS serve {' and '.join(TENANTS)}, and their made-up agents.\n\n"
            f"  export PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH\n"
            f"  . {trial}/admin.env\n"
            "  ctxmem top\n"
            f"  ctxmem doctor --tenant-token-file {trial}/tenants/{TENANTS[0]}.token\n\n"
            f"Prometheus is at http://{HOST}:{self._port + PROMETHEUS_PORT}, "
            f"and the logs are in {self._directory}.\n`make cluster-stop` ends it all."
        )

    def _start_node(self, name: str, s3_port: int) -> None:
        own, config = self._directory / name, self._trial / name / "ctxmem.toml"
        config.write_text('object_size = "512MiB"\n' + config.read_text())
        flags = ["--config", config, "--dram", "128MiB", "--flash", f"{own}:256MiB"]
        flags += ["--object", f"s3://{s3.BUCKET}/{name}"]
        env = {
            "AWS_ENDPOINT_URL": f"http://{HOST}:{s3_port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": s3.KEY_ID,
            "AWS_SECRET_ACCESS_KEY": s3.SECRET,
        }
        node = self._run(name, *CTXMEM, "serve", *flags, env=env, stdout=subprocess.PIPE)
        if not (node.stdout and node.stdout.readline()):
            raise ChildProcessError(f"{name} has not started; see {own}.log")

    def _start_prometheus(self) -> None:
        job = {
            "job_name": "ctxmem",
            "scheme": "https",
            "tls_config": {"ca_file": str(self._trial / "ca.pem")},
            "authorization": {"credentials_file": str(self._trial / "monitor.token")},
            "static_configs": [{"targets": [f"{HOST}:{self._port + p + 2}" for p in NODE_PORTS]}],
        }
        settings = {
            "global": {"scrape_interval": "2s"},
            "rule_files": [str(ROOT / "deploy/monitoring/alerts.yaml")],
            "scrape_configs": [job],
        }
        (file := self._directory / "prometheus.yaml").write_text(json.dumps(settings))
        self._run(
            "prometheus",
            ROOT / ".tools/prometheus/bin/prometheus",
            f"--config.file={file}",
            f"--storage.tsdb.path={self._directory / 'prometheus'}",
            f"--web.listen-address={HOST}:{self._port + PROMETHEUS_PORT}",
        )

    def _run(
        self,
        name: str,
        *command: object,
        env: Mapping[str, str] | None = None,
        stdout: int | None = None,
    ) -> subprocess.Popen[bytes]:
        """Starts a process without the user's cloud, proxy or ctxmem settings."""
        bare = {"PATH": os.environ["PATH"], "AWS_EC2_METADATA_DISABLED": "true", **(env or {})}
        with (self._directory / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                list(map(str, command)), env=bare, stdout=stdout or log, stderr=log
            )
        self._stack.callback(_end, process)
        return process


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _is_held(lock: TextIO) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def supervise(directory: Path, port: int, lock: TextIO, ready: int) -> None:
    """Writes a byte to `ready` once the cluster runs."""
    os.setsid()
    lock.truncate(0)
    print(os.getpid(), file=lock, flush=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for name in [name for name in os.environ if name.upper().startswith("AWS_")]:
        del os.environ[name]
    with ExitStack() as stack, (directory / "supervisor.log").open("w") as log:
        terminal = os.dup(sys.stderr.fileno())
        os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
        cluster = Cluster(directory, port, stack)
        try:
            cluster.start()
        except (OSError, AssertionError, subprocess.CalledProcessError) as error:
            os.write(terminal, f"cluster: {error}\n".encode())
            raise
        print(cluster.describe(), flush=True)
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.close(terminal)
        os.write(ready, b"1")
        cluster.keep_traffic_going()


def start(directory: Path, port: int, lock: TextIO) -> None:
    if _is_held(lock):
        sys.exit("cluster: it is running already; `make cluster-stop` ends it")
    if (directory / "supervisor.log").exists():  # left by an earlier run
        shutil.rmtree(directory)
    directory.mkdir(exist_ok=True)
    heard, ready = os.pipe()
    if not (supervisor := os.fork()):
        return supervise(directory, port, lock, ready)
    os.close(ready)
    try:
        sys.exit(0 if os.read(heard, 1) else 1)
    except KeyboardInterrupt:
        os.kill(supervisor, signal.SIGTERM)
        sys.exit(130)


def stop(lock: TextIO) -> None:
    if not _is_held(lock):
        return print("No cluster is running.")
    lock.seek(0)
    os.kill(int(lock.read()), signal.SIGTERM)
    fcntl.flock(lock, fcntl.LOCK_EX)
    print("The cluster has stopped.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["start", "stop"])
    parser.add_argument("--directory", type=Path, default=ROOT / "build/cluster")
    parser.add_argument("--port", type=int, default=7420, help="the first of 43")
    options = parser.parse_args()
    directory = options.directory.absolute()
    directory.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{directory}.lock").open("a+") as lock:
        start(directory, options.port, lock) if options.action == "start" else stop(lock)


if __name__ == "__main__":
    main()
