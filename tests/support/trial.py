"""What `ctxmem init` writes, as tests use it."""

import shlex

import ctxmem
from ctxmem.credentials import Credentials, read_tokens
from tests.support.processes import run_cli


class Trial:
    def __init__(self, directory, *flags):
        self.directory = directory
        done = run_cli("init", directory, "--tenants", "alpha,beta", *flags)
        assert done.returncode == 0, done.stderr

    @classmethod
    def at(cls, directory):
        """Opens a directory that `ctxmem init` has already written."""
        trial = object.__new__(cls)
        trial.directory = directory
        return trial

    def env(self, holder):
        """Returns the variables for `holder`, which is admin, monitor or tenants/NAME."""
        words = shlex.split((self.directory / f"{holder}.env").read_text())
        return dict(word.split("=", 1) for word in words if word != "export")

    def credentials(self, holder):
        env = self.env(holder)
        tls = ctxmem.Tls(*(env.get(f"CTXMEM_TLS_{name}") for name in ("CA", "CERT", "KEY")))
        return Credentials(read_tokens(env["CTXMEM_TOKEN_FILE"])[-1], tls)

    def connect(self, address, tenant="alpha", **options):
        return ctxmem.connect(address, **vars(self.credentials(f"tenants/{tenant}")) | options)

    def config(self, number=1, etcd=True):
        lines = (self.directory / f"node{number}/ctxmem.toml").read_text().splitlines(True)
        return "".join(line for line in lines if etcd or not line.startswith("etcd = "))

    def secrets(self):
        return [file.read_text().strip() for file in self.directory.rglob("*.token")]
