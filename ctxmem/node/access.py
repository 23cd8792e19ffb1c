"""Who a token stands for, and what each tenant may take of the node."""

import enum
import hashlib
import logging
import threading
from collections import defaultdict
from typing import NamedTuple

from ctxmem import _native, audit
from ctxmem.credentials import read_tokens
from ctxmem.errors import UsageError
from ctxmem.files import stamp_of
from ctxmem.node.config import Config, ConfigError, Secret
from ctxmem.types.identity import DEFAULT_TENANT, tenant_suffix

log = logging.getLogger(__name__)


class Role(enum.Flag):
    TENANT = enum.auto()
    MONITOR = enum.auto()
    ADMIN = enum.auto()
    PEER = enum.auto()


class Caller(NamedTuple):
    role: Role
    tenant: str = ""
    forwarded: bool = False  # whether another node has passed the call on
    token_id: str = ""  # the start of its token's SHA-256
    peer: str = ""  # where the call has come from, as gRPC names it

    @property
    def holder(self) -> str:
        if self.role == Role.TENANT:
            return f"tenant {self.tenant}"
        return "anyone" if self.role == ANYONE.role else str(self.role.name).lower()

    def __str__(self) -> str:
        token = f" (token {self.token_id})" if self.token_id else ""
        return f"{self.holder}{token} {'by way of' if self.forwarded else 'from'} {self.peer}"

    @property
    def scope(self) -> str:
        """The one tenant whose blocks and figures it may see; empty for all."""
        return self.tenant if self.role == Role.TENANT else ""


ANYONE = Caller(Role.TENANT | Role.ADMIN, DEFAULT_TENANT)  # on a node without tenants

_NATIVE_ROLES = {
    Role.TENANT: _native.Role.TENANT,
    Role.PEER: _native.Role.NODE,
    Role.ADMIN: _native.Role.OPERATOR,
    Role.MONITOR: _native.Role.OPERATOR,
}


class Access:
    """Thread-safe. Raises ConfigError, with nothing changed, for settings that it cannot use."""

    def __init__(self, store: _native.Store, server: _native.Server, config: Config) -> None:
        self._store, self._server = store, server
        self._open = not config.tenants
        self._lock = threading.Lock()
        self._callers: dict[bytes, Caller] = {}
        self._config = config
        self.configure(config)

    def identify(self, authorization: str | None) -> Caller | None:
        """Finds the caller from the value of an Authorization header."""
        scheme, _, token = (authorization or "").partition(" ")
        known = self._callers.get(_digest(token.strip())) if scheme.lower() == "bearer" else None
        return ANYONE if self._open else known

    def has_tenant(self, name: str) -> bool:
        return name == DEFAULT_TENANT if self._open else name in self._config.tenants

    @property
    def tenants(self) -> int:
        return max(1, len(self._config.tenants))

    def configure(self, config: Config) -> None:
        if self._open != (not config.tenants):
            raise ConfigError("adding the first tenant, or removing the last, takes a restart")
        with self._lock:
            stamps = _stamps(config)
            callers, problems = _callers(config)
            if problems:
                raise ConfigError(problems[0])
            _audit_limits(self._config, config)
            self._config, self._stamps = config, stamps
            self._store.allow(allowances(config))
            self._server.set_dram_readers([tenant_suffix(name) for name in config.dram_readers])
            self._admit(callers, "the settings" if self._callers else None)

    def reread_tokens(self) -> bool:
        """Returns whether a file has changed. A token that is no longer in one is revoked."""
        with self._lock:
            if (stamps := _stamps(self._config)) == self._stamps:
                return False
            self._stamps = stamps
            callers, problems = _callers(self._config)
            self._admit(callers, "a token file")
        log.info("read the token files again")
        for problem in problems:
            log.warning("%s", problem)
        return True

    def _admit(self, callers: dict[bytes, Caller], changed_by: str | None) -> None:
        before, after = set(self._callers.values()), set(callers.values())
        for action, changed in (("grant", after - before), ("revoke", before - after)):
            for caller in sorted(changed, key=str) if changed_by else ():
                audit.record(
                    action, str(changed_by), f"{caller.holder}, token {caller.token_id}", 1
                )
        self._callers, config = callers, self._config
        if self._open:
            return
        # One tenant must not be able to lock out the others.
        usual = max(1, config.max_connections // min(2, len(config.tenants)))
        limits = {name: tenant.max_connections or usual for name, tenant in config.tenants.items()}
        self._server.restrict_to(
            [
                (digest, _NATIVE_ROLES[role], tenant_suffix(tenant), limits.get(tenant, 0))
                for digest, (role, tenant, *_) in callers.items()
            ]
        )


def allowances(config: Config) -> dict[str, tuple[int, float, int, float]]:
    """Each tenant's quota, share, room and ttl, as native/cache/tenants.h describes them."""
    capacity = config.capacity
    if not config.tenants:
        return {"": (0, 1.0, capacity, 0.0)}
    quotas = {name: min(t.quota, capacity) for name, t in config.tenants.items() if t.quota}
    promised, unlimited = sum(quotas.values()), len(config.tenants) - len(quotas)
    shares = {name: quota / max(capacity, promised) for name, quota in quotas.items()}
    rest = max(0.0, 1 - promised / capacity) / max(1, unlimited)
    allowed = {}
    for name, tenant in config.tenants.items():
        share = shares.get(name, rest)
        room = int(capacity * (share or 1 / len(config.tenants)))
        allowed[tenant_suffix(name)] = tenant.quota or 0, share, room, tenant.ttl or 0.0
    return allowed


def _audit_limits(old: Config, new: Config) -> None:
    if set(old.dram_readers) != set(new.dram_readers):
        readers = f"dram_readers = {sorted(new.dram_readers)}"
        audit.record("change access", "the settings", readers, len(new.dram_readers))
    for name in sorted(old.tenants.keys() & new.tenants.keys()):
        for limit in ("quota", "ttl", "max_connections"):
            if (value := getattr(new.tenants[name], limit)) != getattr(old.tenants[name], limit):
                audit.record(
                    "change access", "the settings", f"tenant {name}, {limit} = {value}", 1
                )


def token_problems(config: Config) -> list[str]:
    return _callers(config)[1]


def _secrets(config: Config) -> list[tuple[str, Secret, Caller]]:
    tenants = config.tenants.items()
    operators = {Role.ADMIN: config.admin, Role.MONITOR: config.monitor, Role.PEER: config.peers}
    names = {Role.ADMIN: "admin", Role.MONITOR: "monitor", Role.PEER: "peers"}
    return [
        *((f"tenants.{name}", secret, Caller(Role.TENANT, name)) for name, secret in tenants),
        *((names[role], secret, Caller(role)) for role, secret in operators.items() if secret),
    ]


def _callers(config: Config) -> tuple[dict[bytes, Caller], list[str]]:
    claims: defaultdict[bytes, dict[str, Caller]] = defaultdict(dict)
    problems = []
    for table, secret, caller in _secrets(config):
        digests = list(secret.token_sha256)
        try:
            digests += map(_digest, read_tokens(secret.token_file) if secret.token_file else ())
        except UsageError as error:
            problems.append(f"{table}: {error}")
        for digest in digests:
            claims[digest][table] = caller._replace(token_id=digest[:4].hex())
    problems += [
        f"{' and '.join(tables)} have the same token; each needs its own"
        for tables in claims.values()
        if len(tables) > 1
    ]
    return {d: next(iter(t.values())) for d, t in claims.items() if len(t) == 1}, problems


def _stamps(config: Config) -> list[object]:
    return [stamp_of(secret.token_file) for _, secret, _ in _secrets(config) if secret.token_file]


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
