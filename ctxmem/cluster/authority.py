"""A certificate authority for a trial cluster."""

import datetime
import ipaddress
from collections.abc import Sequence
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFETIME = datetime.timedelta(days=365)
CLOCK_SKEW = datetime.timedelta(hours=1)


class Pem(NamedTuple):
    cert: str
    key: str


class Authority:
    def __init__(self, pem: Pem) -> None:
        self.pem = pem
        self._name, self._key = _certificate(pem).subject, _key(pem)

    @classmethod
    def create(cls, name: str) -> "Authority":
        key = ec.generate_private_key(ec.SECP256R1())
        return cls(_sign(_name(name), key, _name(name), key, [], is_authority=True))

    def renew(self, old: Pem) -> Pem:
        """Keeps the key and the names, so the old and the new are valid side by side."""
        known = _certificate(old)
        kinds = x509.ExtendedKeyUsage, x509.SubjectAlternativeName
        kept = [one.value for one in known.extensions if isinstance(one.value, kinds)]
        return _sign(self._name, self._key, known.subject, _key(old), kept, old == self.pem)

    def issue(self, name: str, hosts: Sequence[str] = ()) -> Pem:
        """Issues a certificate.

        Without hosts it is a client's only, and cannot pose as a server.
        """
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH, *[ExtendedKeyUsageOID.SERVER_AUTH] * bool(hosts)]
        extensions: list[x509.ExtensionType] = [x509.ExtendedKeyUsage(uses)]
        if hosts:
            extensions.append(x509.SubjectAlternativeName(map(_host, dict.fromkeys(hosts))))
        key = ec.generate_private_key(ec.SECP256R1())
        return _sign(self._name, self._key, _name(name), key, extensions, is_authority=False)


def _sign(
    issuer: x509.Name,
    signer: ec.EllipticCurvePrivateKey,
    subject: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    extensions: Sequence[x509.ExtensionType],
    is_authority: bool,
) -> Pem:
    now = datetime.datetime.now(datetime.timezone.utc)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder()
        .issuer_name(issuer)
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - CLOCK_SKEW)
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(usage, critical=True)
    )
    for extension in (
        *extensions,
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        builder = builder.add_extension(extension, critical=False)
    pem = serialization.Encoding.PEM
    private = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return Pem(
        builder.sign(signer, hashes.SHA256()).public_bytes(pem).decode(),
        key.private_bytes(pem, *private).decode(),
    )


def _certificate(pem: Pem) -> x509.Certificate:
    return x509.load_pem_x509_certificate(pem.cert.encode())


def _key(pem: Pem) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem.key.encode(), None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("a key is not one that `ctxmem init` has made")
    return key


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text[:64])])


def _host(text: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(text))
    except ValueError:
        return x509.DNSName(text)
