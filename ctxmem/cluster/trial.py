"""The files of a trial cluster: authorities, certificates, tokens and settings."""

import hashlib
import json
import secrets
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ctxmem.addresses import format_address, parse_address
from ctxmem.cluster.authority import Authority, Pem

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
        ours, etcds = Authority("ctxmem trial"), Authority("ctxmem trial etcd")
        holders = [*OPERATORS, *(f"tenants/{name}" for name in self.tenants)]
        tokens = {holder: secrets.token_urlsafe(32) for holder in holders}
        files = {
            **_pair("ca", ours.pem),
            **_pair("etcd/ca", etcds.pem),
            **_pair("etcd/server", etcds.issue("etcd", [parse_address(self.etcd)[0]])),
            "etcd/etcd.yaml": self._etcd_settings(),
            "peers.token": secrets.token_urlsafe(32) + "\n",
        }
        for holder, token in tokens.items():
            files |= {f"{holder}.token": token + "\n", f"{holder}.env": self._environment(holder)}
            files |= _pair(holder, ours.issue(holder)) if self.mutual else {}
        for number, address in enumerate(self.nodes, 1):
            name = f"node{number}"
            files |= _pair(f"{name}/node", ours.issue(name, [parse_address(address)[0]]))
            files |= _pair(f"{name}/etcd", etcds.issue(name))
            files[f"{name}/ctxmem.toml"] = self._node_settings(name, address, tokens)
        return files

    def _path(self, name: str) -> str:
        """Returns the file's absolute path, quoted for TOML or YAML."""
        return json.dumps(str(self.directory / name), ensure_ascii=False)

    def _node_settings(self, name: str, address: str, tokens: dict[str, str]) -> str:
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
        for holder, token in tokens.items():
            folder, _, tenant = holder.partition("/")
            lines += [
                f'\n[{folder}."{tenant}"]' if "." in tenant else f"\n[{holder.replace('/', '.')}]",
                f'token_sha256 = "{hashlib.sha256(token.encode()).hexdigest()}"',
                *(['# quota = "64GiB"'] if tenant else []),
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
        values["NODE"] = self.nodes[0]
        return "".join(f"export CTXMEM_{name}={shlex.quote(v)}\n" for name, v in values.items())


def _pair(stem: str, pem: Pem) -> dict[str, str]:
    return {f"{stem}.pem": pem.cert, f"{stem}.key": pem.key}
