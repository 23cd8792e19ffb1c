import contextlib
import subprocess

import pytest

from tests.deploy.support import TOOLS, run
from tests.support import eventually

# `make cluster`, which another test runs meanwhile, takes the usual ones.
ETCD_PORTS = (
    "--listen-client-urls=http://127.0.0.1:2479",
    "--advertise-client-urls=http://127.0.0.1:2479",
    "--listen-peer-urls=http://127.0.0.1:2480",
)


@pytest.fixture(scope="session")
def kubectl(tmp_path_factory):
    """Of a real API server, with nothing behind it that would run a pod."""
    tmp_path = tmp_path_factory.mktemp("kubernetes")
    key, tokens, programs = tmp_path / "key.pem", tmp_path / "tokens", TOOLS / "kubernetes/bin"
    run("openssl", "genrsa", "-out", key, 2048)
    tokens.write_text("test,test,1,system:masters\n")
    servers = [
        [TOOLS / "etcd/bin/etcd", f"--data-dir={tmp_path}/etcd", *ETCD_PORTS],
        [
            programs / "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2479",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={tmp_path}",
            f"--token-auth-file={tokens}",
            "--service-account-issuer=test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        ],
    ]
    flags = ["--server=https://127.0.0.1:6443", "--token=test", "--kubeconfig=/dev/null"]
    flags += [f"--certificate-authority={tmp_path}/apiserver.crt", f"--cache-dir={tmp_path}/cache"]

    def kubectl(*arguments, **options):
        return run(programs / "kubectl", *flags, *arguments, env={}, **options)

    with contextlib.ExitStack() as stack, (tmp_path / "log").open("w") as log:
        for command in servers:
            server = stack.enter_context(subprocess.Popen(command, env={}, stdout=log, stderr=log))
            stack.callback(server.kill)
        eventually(lambda: kubectl("get", "--raw=/readyz", check=False).returncode == 0)
        yield kubectl
