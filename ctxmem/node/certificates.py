"""The node's TLS files, in the form that each library wants."""

import os
import ssl
from pathlib import Path

import grpc
from cryptography import x509

from ctxmem.credentials import Tls
from ctxmem.errors import UsageError
from ctxmem.files import read_small
from ctxmem.node.config import Config, ConfigError, TlsFiles, TlsSettings

# Python's gRPC cannot set a lowest version. This list is only for TLS 1.2, and its one suite
# needs a pre-shared key, which gRPC never has: so only TLS 1.3 can be agreed.
_NO_TLS_1_2 = "ECDHE-PSK-CHACHA20-POLY1305"


class Certificates:
    """Read once. Raises ConfigError if a file cannot be used."""

    def __init__(self, settings: TlsSettings) -> None:
        os.environ["GRPC_SSL_CIPHER_SUITES"] = _NO_TLS_1_2
        self.mutual = settings.mutual
        clients_ca = settings.ca if settings.mutual else None
        as_client(settings, "tls")
        self.native = Tls(clients_ca, settings.cert, settings.key)._context(for_node=True)
        self.chain = read(settings.cert)
        self.expiry = int(min(one.not_valid_after_utc.timestamp() for one in self.chain))
        self.grpc = grpc.ssl_server_certificate_configuration(
            [(settings.key.read_bytes(), settings.cert.read_bytes())],
            clients_ca.read_bytes() if clients_ca else None,
        )
        self.https = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.https.minimum_version = ssl.TLSVersion.TLSv1_3
        self.https.load_cert_chain(settings.cert, settings.key)
        if clients_ca:
            self.https.load_verify_locations(clients_ca)
            self.https.verify_mode = ssl.CERT_REQUIRED


def read(file: Path) -> list[x509.Certificate]:
    """Raises ConfigError."""
    try:
        return x509.load_pem_x509_certificates(read_small(file))
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from error
    except UsageError as error:
        raise ConfigError(str(error)) from error
    except ValueError as error:
        raise ConfigError(f"{file} holds no certificate in PEM") from error


def files_of(config: Config) -> list[Path]:
    tables = [table for table in (config.tls, config.etcd_tls) if table]
    return [file for table in tables for file in (table.ca, table.cert, table.key) if file]


def as_client(files: TlsFiles | TlsSettings, table: str) -> Tls:
    """Checks the files too."""
    try:
        tls = Tls(files.ca, files.cert, files.key, getattr(files, "server_name", None))
        tls._context()
    except UsageError as error:
        raise ConfigError(f"{table}: {error}") from error
    return tls


def https_client(tls: Tls) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=tls.ca)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    return context
