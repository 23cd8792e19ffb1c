"""Changes to the directory that `ctxmem init` has written, which keep the operator's edits."""

import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomlkit

from ctxmem.addresses import format_address
from ctxmem.cluster.authority import Authority, Pem
from ctxmem.cluster.trial import OPERATORS, Trial, digest_of, new_token
from ctxmem.credentials import read_tokens
from ctxmem.errors import UsageError
from ctxmem.node.config import Config, load_config

Files = dict[str, str]

# What every node of a cluster must have alike, beside the files that it names.
_SHARED = ("etcd", "cluster", "tenants", *OPERATORS)


class TrialDirectory:
    """Each change returns the files to write, keyed by their paths in the directory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        found = (f for f in directory.glob("node*/ctxmem.toml") if f.parent.name[4:].isdecimal())
        files = sorted(found, key=lambda file: int(file.parent.name[4:]))
        self._configs = {file.parent.name: load_config(file, True) for file in files}
        configs = list(self._configs.values())
        if not configs or not (tls := configs[0].tls):
            raise UsageError(f"{directory} is not a directory that `ctxmem init` has written")
        nodes = list(map(_address_of, configs))
        self._trial = Trial(directory, nodes, list(configs[0].tenants), "", tls.mutual)

    def add_node(self, address: str) -> tuple[str, Files]:
        """Returns the new node's name too."""
        if address in self._trial.nodes:
            raise UsageError(f"{address} is a node of this cluster already")
        first, last = next(iter(self._configs)), list(self._configs)[-1]
        name, nodes = f"node{int(last[4:]) + 1}", [*self._trial.nodes, address]
        files = self._trial.node_files(
            name, address, self._authority("ca"), self._authority("etcd/ca"), tables=""
        )
        settings, model = tomlkit.parse(files[f"{name}/ctxmem.toml"]), self._settings(first)
        settings.update({key: model[key] for key in _SHARED if key in model})
        files[f"{name}/ctxmem.toml"] = tomlkit.dumps(settings)
        line = f"export CTXMEM_NODE={shlex.quote(','.join(nodes))}"
        for file in (*self._directory.glob("*.env"), *self._directory.glob("tenants/*.env")):
            text = re.sub("(?m)^export CTXMEM_NODE=.*$", lambda _: line, file.read_text("utf-8"))
            files[str(file.relative_to(self._directory))] = text
        return name, files

    def add_tenant(self, name: str) -> Files:
        if any(name in config.tenants for config in self._configs.values()):
            raise UsageError(f"there is a tenant {name!r} already")
        files, table = self._trial.holder_files(f"tenants/{name}", self._authority("ca"))
        for node in self._configs:
            files[f"{node}/ctxmem.toml"] = (
                tomlkit.dumps(self._settings(node)).rstrip() + "\n" + table
            )
        return files

    def add_token(self, holder: str) -> Files:
        """The nodes go on accepting the old tokens, so that running clients keep working."""
        token, old = new_token(), read_tokens(self._token_file(holder))
        files = self._with_digests(holder, lambda known: [*known, digest_of(token)])
        return files | {f"{holder}.token": "\n".join([*old, token, ""])}

    def revoke_old_tokens(self, holder: str) -> Files:
        *old, token = read_tokens(self._token_file(holder))
        if not old:
            raise UsageError(f"{holder}.token has only one token; rotate it first")
        revoked = set(map(digest_of, old))
        files = self._with_digests(
            holder,
            lambda known: [d for d in known if d.lower() not in revoked] + [digest_of(token)],
        )
        return files | {f"{holder}.token": token + "\n"}

    def renew(self) -> Files:
        files = {}
        for file in sorted(self._directory.glob("*.key")) + sorted(self._directory.glob("*/*.key")):
            stem = str(file.relative_to(self._directory)).removesuffix(".key")
            if (self._directory / f"{stem}.pem").exists():
                for_etcd = stem.startswith("etcd/") or re.fullmatch(r"node\d+/etcd", stem)
                authority = self._authority("etcd/ca" if for_etcd else "ca")
                files[f"{stem}.pem"] = authority.renew(self._pem(stem)).cert
        return files

    def holder_named(self, name: str) -> str:
        """A tenant that is named like an operator is given as tenants/NAME."""
        tenant = name.removeprefix("tenants/")
        if name not in OPERATORS and tenant not in self._trial.tenants:
            known = ", ".join([*OPERATORS, *self._trial.tenants])
            raise UsageError(f"nobody is named {name!r}; there are {known}")
        return name if name in OPERATORS else f"tenants/{tenant}"

    def _token_file(self, holder: str) -> Path:
        return self._directory / f"{holder}.token"

    def _with_digests(self, holder: str, change: Callable[[list[str]], list[str]]) -> Files:
        files = {}
        for node in self._configs:
            settings = self._settings(node)
            table: Any = settings
            for key in holder.split("/"):
                table = table.get(key, {})
            if "token_sha256" not in table:
                raise UsageError(f"{node}/ctxmem.toml has no token_sha256 for {holder}")
            known = table["token_sha256"].unwrap()
            digests = change([known] if isinstance(known, str) else known)
            table["token_sha256"] = list(dict.fromkeys(digests))
            files[f"{node}/ctxmem.toml"] = tomlkit.dumps(settings)
        return files

    def _settings(self, node: str) -> tomlkit.TOMLDocument:
        return tomlkit.parse((self._directory / node / "ctxmem.toml").read_text("utf-8-sig"))

    def _pem(self, stem: str) -> Pem:
        return Pem(*((self._directory / f"{stem}.{end}").read_text() for end in ("pem", "key")))

    def _authority(self, stem: str) -> Authority:
        try:
            return Authority(self._pem(stem))
        except ValueError as error:
            raise UsageError(f"cannot use {stem}.pem and {stem}.key: {error}") from error


def _address_of(config: Config) -> str:
    host, port = config.advertise or config.listen
    return format_address(host, port or config.listen.port)
