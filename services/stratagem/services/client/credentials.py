"""A client's bearer token and TLS configuration."""

import os
from pathlib import Path
from typing import NamedTuple, Self

import grpc

from stratagem.agent import InvalidInput
from stratagem.services.grpc_config import CHANNEL_OPTIONS, is_loopback, read_pem_files

_CLIENT_CHANNEL_OPTIONS = [
    *CHANNEL_OPTIONS,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_TRUE_VALUES = ("1", "true", "yes")


class Credentials(NamedTuple):
    """How a client authenticates itself and the server.

    A connection uses TLS if `ca` or `cert` is given, or if its address is not loopback and `plaintext` is false.

    Attributes:
        token: The bearer token.
        ca: The PEM file of the CA that signed the server's certificate; by default, the public CAs.
        cert: The PEM file of the client's certificate, for mutual TLS.
        key: The PEM file of that certificate's private key.
        plaintext: Whether to connect without TLS to an address that is not loopback.
    """

    token: str | None = None
    ca: str | Path | None = None
    cert: str | Path | None = None
    key: str | Path | None = None
    plaintext: bool = False

    def __repr__(self) -> str:
        return "Credentials(…)"  # Keeps the token out of logs and tracebacks.

    @classmethod
    def from_environment(cls) -> Self:
        """Read STRATAGEM_TOKEN, STRATAGEM_CA, STRATAGEM_CERT, STRATAGEM_KEY and STRATAGEM_PLAINTEXT."""
        return cls(
            token=os.environ.get("STRATAGEM_TOKEN"),
            ca=os.environ.get("STRATAGEM_CA"),
            cert=os.environ.get("STRATAGEM_CERT"),
            key=os.environ.get("STRATAGEM_KEY"),
            plaintext=os.environ.get("STRATAGEM_PLAINTEXT", "").lower() in _TRUE_VALUES,
        )

    def create_channel(self, address: str) -> grpc.Channel:
        """Return a channel to a HOST:PORT `address`. It does not send the token; see `build_metadata`.

        Raises:
            InvalidInput: Only one of `cert` and `key` is given, or a PEM file is invalid.
        """
        if bool(self.cert) != bool(self.key):
            raise InvalidInput("the client's `cert` and `key` require each other; give both or neither")
        has_tls_files = bool(self.ca or self.cert)
        if not has_tls_files and (self.plaintext or is_loopback(address)):
            return grpc.insecure_channel(address, _CLIENT_CHANNEL_OPTIONS)
        files = read_pem_files(self.ca, self.key, self.cert)
        credentials = grpc.ssl_channel_credentials(files.ca_certificates, files.private_key, files.certificate_chain)
        return grpc.secure_channel(address, credentials, _CLIENT_CHANNEL_OPTIONS)

    def build_metadata(self) -> tuple[tuple[str, str], ...]:
        """Return the headers that each call must carry.

        Raises:
            InvalidInput: The token cannot be sent in a header.
        """
        token = (self.token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InvalidInput("must be printable ASCII; check that it was copied correctly", ("token",))
        return (("authorization", f"Bearer {token}"),) if token else ()
