"""Authentication by bearer token, client certificate or trusted proxy header, and the mapping of callers to tenants.

It has two stages. Headers are checked before a call's message is read. A client certificate is verified by the TLS
handshake, and its name is available only once the call has a context. The tenant "" stands for no named tenant.
"""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import grpc

from stratagem.agent.errors import InvalidInput, Unauthenticated
from stratagem.agent.formats.input_files import read_file_bytes
from stratagem.services.grpc_config import is_loopback, read_pem_files
from stratagem.services.server.config import ServerSettings

Metadata = Iterable[tuple[str, Any]]

_MAX_TENANT_LENGTH = 200
_MIN_TOKEN_LENGTH = 16
_TOKEN_LINE_PATTERN = re.compile(
    rf"(?P<tenant>\S{{1,{_MAX_TENANT_LENGTH}}})\s+(?P<token>[!-~]{{{_MIN_TOKEN_LENGTH},}})"
)


class Authenticator:
    """Identifies the tenant of each call, by the method that the server's settings select.

    Raises:
        InvalidInput: The address is not loopback and is unprotected, or the token file is invalid.
    """

    def __init__(self, settings: ServerSettings) -> None:
        is_protected = settings.tls_cert and (settings.tokens or settings.client_ca)
        if not (is_loopback(settings.listen) or is_protected or settings.behind_proxy):
            raise InvalidInput(
                f"{settings.listen} is not a loopback address, so it requires --tls-cert and --tls-key, with --tokens "
                "or --client-ca; or use 127.0.0.1, or --behind-proxy if a proxy provides TLS and authentication",
                ("listen",),
            )
        self._settings = settings
        self._tenant_by_token_hash = _read_token_file(settings.tokens) if settings.tokens else None

    def load_credentials(self) -> grpc.ServerCredentials | None:
        """Return the server's TLS credentials, or None if it serves plaintext.

        Raises:
            InvalidInput: A PEM file is invalid.
        """
        settings = self._settings
        if not (settings.tls_cert and settings.tls_key):
            return None
        files = read_pem_files(settings.client_ca, settings.tls_key, settings.tls_cert)
        return grpc.ssl_server_credentials(
            [(files.private_key or b"", files.certificate_chain or b"")],
            files.ca_certificates,
            require_client_auth=files.ca_certificates is not None,
        )

    def authenticate_headers(self, metadata: Metadata) -> str:
        """Return the tenant that a call's headers identify, or "" if the server requires no header.

        Raises:
            Unauthenticated: The required header is missing or invalid.
        """
        if self._tenant_by_token_hash is not None:
            scheme, _, token = _get_header(metadata, "authorization").partition(" ")
            tenant = self._tenant_by_token_hash.get(_hash_token(token.strip()))
            if scheme.lower() != "bearer" or tenant is None:
                raise Unauthenticated(
                    "the token is missing or unknown; set STRATAGEM_TOKEN, or send `authorization: Bearer TOKEN`"
                )
            return tenant
        if self._settings.tenant_header:
            tenant = _get_header(metadata, self._settings.tenant_header.lower())
            if not 0 < len(tenant) <= _MAX_TENANT_LENGTH:
                raise Unauthenticated("the tenant header is missing or invalid; connect through the proxy")
            return tenant
        return ""

    def resolve_tenant(self, header_tenant: str, context: grpc.aio.ServicerContext[Any, Any]) -> str:
        """Return the result of `authenticate_headers` or, if that is empty, the client certificate's common name.

        Raises:
            Unauthenticated: The certificate must identify the tenant, and has no common name.
        """
        if header_tenant or not self._settings.client_ca:
            return header_tenant
        common_names = context.auth_context().get("x509_common_name", ())
        common_name = next(iter(common_names), b"")
        if not common_name:
            raise Unauthenticated("the client certificate has no common name; set it to the tenant")
        return common_name.decode(errors="backslashreplace")


def _get_header(metadata: Metadata, name: str) -> str:
    """Return a header's value, or "" unless it occurs exactly once: a caller may have added one to the proxy's."""
    values = [value for key, value in metadata if key == name]
    return str(values[0]) if len(values) == 1 else ""


def _hash_token(token: str) -> bytes:
    """Return the lookup key of a token. Comparing hashes keeps the lookup time from revealing a token's prefix."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _read_token_file(path: Path) -> dict[bytes, str]:
    """Return the tenants by token hash. No error quotes the file, which holds credentials."""
    tenant_by_token_hash: dict[bytes, str] = {}
    lines = read_file_bytes(path).decode("utf-8-sig", "replace").splitlines()
    for line_number, line in enumerate(map(str.strip, lines), start=1):
        if not line or line.startswith("#"):
            continue
        source = f"{path}:{line_number}"
        match = _TOKEN_LINE_PATTERN.fullmatch(line)
        if not match:
            message = f"expected a tenant, a space, and a token of at least {_MIN_TOKEN_LENGTH} ASCII characters"
            raise InvalidInput(message, source=source)
        first_tenant = tenant_by_token_hash.setdefault(_hash_token(match["token"]), match["tenant"])
        if first_tenant != match["tenant"]:
            raise InvalidInput("another tenant has the same token; give each tenant a distinct one", source=source)
    if not tenant_by_token_hash:
        raise InvalidInput("has no token; add a line with a tenant and its token", source=str(path))
    return tenant_by_token_hash
