"""The settings that all connectors share."""

from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    StrictBool,
    StrictInt,
    ValidationError,
)

import ctxmem
from ctxmem.addresses import DEFAULT_ADDRESS
from ctxmem.client.client import open_client
from ctxmem.credentials import Credentials, read_tokens

S = TypeVar("S", bound="Settings")


class Settings(BaseModel):
    """A connector with settings of its own subclasses this."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    address: str = DEFAULT_ADDRESS
    transport: Literal["auto", "shm", "rdma", "tcp"] = "auto"
    timeout: PositiveFloat = 2.0
    rdma_devices: tuple[str, ...] = ()
    fabric: dict[str, StrictBool | StrictInt] = Field(default_factory=dict)
    packed: bool = False
    ttl: PositiveFloat | None = None
    replicas: Literal[1, 2] = 1
    # Secrets are given as files, since an engine logs its settings. Any that are unset come from
    # the environment.
    token_file: str | None = None
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_server_name: str | None = None
    # What happens at start-up if the node refuses those credentials.
    on_denied: Literal["stop", "miss"] = "stop"
    # Names the weights, for when they cannot be identified or hashing them takes too long.
    weights_id: str | None = Field(default=None, min_length=1)

    @classmethod
    def read(cls: type[S], values: Mapping[str, Any]) -> S:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            known = ", ".join(cls.model_fields)
            raise ctxmem.UsageError(
                f"bad ctxmem setting ({'; '.join(problems)}); the settings are {known}"
            ) from None

    def connect(self) -> ctxmem.Client:
        """Connects even if the node is down, so the engine starts; calls miss until it is up."""
        tls = self.tls_ca, self.tls_cert, self.tls_key, self.tls_server_name
        token = read_tokens(self.token_file)[-1] if self.token_file else None
        return open_client(
            self.address,
            self.transport,
            Credentials.of(token, ctxmem.Tls(*tls) if any(tls) else None),
            self.timeout,
            required=False,
            rdma_devices=self.rdma_devices,
            replicas=self.replicas,
            packed=self.packed,
            fabric=self.fabric,
            may_be_denied=self.on_denied == "miss",
        )
