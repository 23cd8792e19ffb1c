"""The files of a trial cluster: authorities, certificates, tokens and settings."""

import hashlib
import json
import secrets
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ctxmem.addresses import format_address, parse_address
from ctxmem.cluster.authority import Authority, Pem
from ctxmem.tiers.disk import OwnerPreservingDisk

OPERATORS = ("admin", "monitor")


@dataclass(frozen=True)
class Trial:
    directory: Path  # absolute
    nodes: Sequence[str]
    tenants: Sequence[str]
    etcd: str
    mutual: bool

    def files(self) -> dict[str, str]:
        """Returns each file's contents, keyed by its path in the directory."""
        # etcd has its own authority, or it would accept a tenant's client certificate.
        ours, etcds = Authority.create("ctxmem trial"), Authority.create("ctxmem trial etcd")
        files = {
            **pair("ca", ours.pem),
            **pair("etcd/ca", etcds.pem),
            **pair("etcd/server", etcds.issue("etcd", [parse_address(self.etcd)[0]])),
            "etcd/etcd.yaml": self._etcd_settings(),
            "peers.token": new_token() + "\n",
        }
        tables = ""
        for holder in (*OPERATORS, *(f"tenants/{name}" for name in self.tenants)):
            own, table = self.holder_files(holder, ours)
            files, tables = files | own, tables + table
        for number, address in enumerate(self.nodes, 1):
            files |= self.node_files(f"node{number}", address, ours, etcds, tables)
        return files

    def holder_files(self, holder: str, authority: Authority) -> tuple[dict[str, str], str]:
        """Returns the files of an operator or a tenant, and its table for the nodes' settings."""
        token = new_token()
        files = {f"{holder}.token": token + "\n", f"{holder}.env": self._environment(holder)}
        files |= pair(holder, authority.issue(holder)) if self.mutual else {}
        folder, _, tenant = holder.partition("/")
        heading = f'{folder}."{tenant}"' if "." in tenant else holder.replace("/", ".")
        quota = '# quota = "64GiB"\n' if tenant else ""
        return files, f'\n[{heading}]\ntoken_sha256 = "{digest_of(token)}"\n{quota}'

    def node_files(
        self, name: str, address: str, ours: Authority, etcds: Authority, tables: str
    ) -> dict[str, str]:
        return {
            **pair(f"{name}/node", ours.issue(name, [parse_address(address)[0]])),
            **pair(f"{name}/etcd", etcds.issue(name)),
            f"{name}/ctxmem.toml": self._node_settings(name, address) + tables,
        }

    def _path(self, name: str) -> str:
        """Returns the file's absolute path, quoted for TOML or YAML."""
        return json.dumps(str(self.directory / name), ensure_ascii=False)

    def _node_settings(self, name: str, address: str) -> str:
        lines = [
            f'listen = "{address}"',
            'dram = "1GiB"',
            f'# flash = ["/mnt/nvme0/ctxmem-{name}:1TB"]',
            f"state = {self._path(f'{name}/state')}",
            f'etcd = ["https://{self.etcd}"]',
            "\n[tls]",
            f"ca = {self._path('ca.pem')}",
            f"cert = {self._path(f'{name}/node.pem')}",
            f"key = {self._path(f'{name}/node.key')}",
            f"mutual = {json.dumps(self.mutual)}",
            "\n[etcd_tls]",
            f"ca = {self._path('etcd/ca.pem')}",
            f"cert = {self._path(f'{name}/etcd.pem')}",
            f"key = {self._path(f'{name}/etcd.key')}",
            "\n[peers]",
            f"token_file = {self._path('peers.token')}",
        ]
        return "\n".join(lines) + "\n"

    def _etcd_settings(self) -> str:
        host, port = parse_address(self.etcd)
        clients, peers = f"https://{self.etcd}", f"https://{format_address(host, port + 1)}"
        security = (
            f"  cert-file: {self._path('etcd/server.pem')}\n"
            f"  key-file: {self._path('etcd/server.key')}\n"
            f"  trusted-ca-file: {self._path('etcd/ca.pem')}\n"
            "  client-cert-auth: true\n"
        )
        return (
            "name: ctxmem\n"
            f"data-dir: {self._path('etcd/data')}\n"
            f'listen-client-urls: "{clients}"\n'
            f'advertise-client-urls: "{clients}"\n'
            f'listen-peer-urls: "{peers}"\n'
            f'initial-advertise-peer-urls: "{peers}"\n'
            f'initial-cluster: "ctxmem={peers}"\n'
            "enable-grpc-gateway: true\n"
            "tls-min-version: TLS1.3\n"
            "auto-compaction-mode: periodic\n"
            'auto-compaction-retention: "1h"\n'
            f"client-transport-security:\n{security}"
            f"peer-transport-security:\n{security}"
        )

    def _environment(self, holder: str) -> str:
        files = {"TOKEN_FILE": f"{holder}.token", "TLS_CA": "ca.pem"}
        if self.mutual:
            files |= {"TLS_CERT": f"{holder}.pem", "TLS_KEY": f"{holder}.key"}
        values = {name: str(self.directory / file) for name, file in files.items()}
        values["NODE"] = ",".join(self.nodes)
        return "".join(f"export CTXMEM_{name}={shlex.quote(v)}\n" for name, v in values.items())


def new_token() -> str:
    return secrets.token_urlsafe(32)


def digest_of(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def write_files(directory: Path, files: Mapping[str, str]) -> None:
    """Replaces each file in one step, since a running node may read it at any moment."""
    for name, text in files.items():
        file = directory / name
        file.parent.mkdir(exist_ok=True)
        draft = file.with_name(f".{file.name}.new")
        draft.unlink(missing_ok=True)
        draft.touch(0o600 if file.suffix in (".key", ".token") else 0o644, exist_ok=False)
        draft.write_text(text, encoding="utf-8")
        if file.exists():
            OwnerPreservingDisk().rename(draft, file)
        else:
            draft.rename(file)


def pair(stem: str, pem: Pem) -> dict[str, str]:
    return {f"{stem}.pem": pem.cert, f"{stem}.key": pem.key}
