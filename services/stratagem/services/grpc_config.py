"""The gRPC configuration that client and server share: channel options, the method table and TLS files."""

import ipaddress
import ssl
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message_factory import GetMessageClass

from stratagem.agent.errors import InvalidInput
from stratagem.agent.formats.input_files import read_file_bytes
from stratagem.v1 import advisor_pb2, planner_pb2, runs_pb2

MAX_MESSAGE_BYTES = 64 * 2**20

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # Keepalive pings detect a peer whose machine failed without closing the connection.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
]


class Rpc(NamedTuple):
    """One method of a gRPC service.

    Attributes:
        name: The method's name, which is unique across the services.
        path: Its HTTP/2 path, such as "/stratagem.v1.RunService/Observe".
        request_type: The generated class of its request.
        response_type: The generated class of its response.
        streams_requests: Whether the client sends a stream.
        streams_responses: Whether the server sends a stream.
    """

    name: str
    path: str
    request_type: Any
    response_type: Any
    streams_requests: bool
    streams_responses: bool


SERVICES = [
    service
    for module in (planner_pb2, runs_pb2, advisor_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]
"""The descriptors of Stratagem's gRPC services."""

RPCS = {
    method.name: Rpc(
        name=method.name,
        path=f"/{service.full_name}/{method.name}",
        request_type=GetMessageClass(method.input_type),
        response_type=GetMessageClass(method.output_type),
        streams_requests=method.client_streaming,
        streams_responses=method.server_streaming,
    )
    for service in SERVICES
    for method in service.methods
}
"""The methods of all services, by name."""


class PemFiles(NamedTuple):
    """The contents of the TLS files of one endpoint, with None for a file that was not given."""

    ca_certificates: bytes | None
    private_key: bytes | None
    certificate_chain: bytes | None


def is_loopback(address: str) -> bool:
    """Return whether the host of a HOST:PORT `address` is "localhost" or a loopback IP address."""
    host = address.rpartition(":")[0]
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def read_pem_files(ca_path: str | Path | None, key_path: str | Path | None, cert_path: str | Path | None) -> PemFiles:
    """Read and validate TLS files. Given invalid ones, gRPC would fail to listen or to connect without naming them.

    Raises:
        InvalidInput: A file is unreadable or holds no certificate, or the key does not match the certificate.
    """
    files = PemFiles(_read_optional_file(ca_path), _read_optional_file(key_path), _read_optional_file(cert_path))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for path in filter(None, (ca_path, cert_path)):
        try:
            context.load_verify_locations(path)
        except ssl.SSLError:
            raise InvalidInput("holds no certificate; give one in PEM format", source=str(path)) from None
    if cert_path:
        try:
            context.load_cert_chain(cert_path, key_path, password="")
        except ssl.SSLError:
            message = f"is not the private key of {cert_path}; give that key in PEM format, without a password"
            raise InvalidInput(message, source=str(key_path)) from None
    return files


def _read_optional_file(path: str | Path | None) -> bytes | None:
    return read_file_bytes(Path(path)) if path else None
