"""The TLS contexts of the SIP line. Reading the config makes them, so a reload renews them."""

import ssl
from pathlib import Path

from bridge.settings import WrongKey, blaming, read_text


def server_context(certificate: Path, private_key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _identify(context, certificate, private_key)
    return context


def client_context(
    authorities: Path | None, certificate: Path | None, private_key: Path | None
) -> ssl.SSLContext:
    """It verifies the peer, and shows our certificate to one that asks."""
    if authorities:
        _check_pem("ca_certificates", authorities, "CERTIFICATE")
    try:
        context = ssl.create_default_context(cafile=authorities)
    except ssl.SSLError:
        raise WrongKey("ca_certificates", "is damaged; copy it again") from None
    # The certificates that PBXs make for themselves often lack the extensions that this demands.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if certificate and private_key:
        _identify(context, certificate, private_key)
    return context


def _identify(context: ssl.SSLContext, certificate: Path, private_key: Path) -> None:
    _check_pem("certificate", certificate, "CERTIFICATE")
    if "ENCRYPTED" in _check_pem("private_key", private_key, "PRIVATE KEY"):
        raise WrongKey("private_key", "has a passphrase; `openssl pkey` writes it without one")
    try:
        context.load_cert_chain(certificate, private_key, password="")
    except ssl.SSLError as error:
        problem = f"cannot be used with that certificate ({error.reason or 'one is damaged'})"
        raise WrongKey("private_key", problem) from None


def _check_pem(key: str, path: Path, label: str) -> str:
    with blaming(key):
        text = read_text(path)
    if f"{label}-----" not in text:
        raise WrongKey(key, f"{path} holds no {label.lower()} in PEM form")
    return text
