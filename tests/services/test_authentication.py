"""Authentication by token, client certificate and proxy header, and the isolation of tenants."""

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from stratagem.agent import InvalidInput, NotFound, Report, Unauthenticated, Unavailable
from stratagem.cli.main import main
from stratagem.services import Client, Credentials
from stratagem.services.server.authentication import Authenticator
from stratagem.services.server.config import ServerSettings
from stratagem.v1 import runs_pb2, runs_pb2_grpc
from tests.support.environment import start_server

NORTH_TOKEN = "north-0123456789abcdef"
SOUTH_TOKEN = "south-0123456789abcdef"
FILE_NAME_BY_SETTING = {"tls_cert": "server", "tls_key": "server.key", "tokens": "tokens", "client_ca": "ca"}
TLS_SETTINGS = ["tls_cert", "tls_key"]


@pytest.fixture(scope="module")
def key_directory(tmp_path_factory):
    """A token file, a CA, and certificates NAME with keys NAME.key. Another CA has signed the one named untrusted."""
    directory = tmp_path_factory.mktemp("keys")
    (directory / "tokens").write_text(f"# callers\nnorth {NORTH_TOKEN}\r\n\nsouth\t{SOUTH_TOKEN}\n")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca")
    certificates = {
        "server": authority.issue_cert("127.0.0.1"),
        "north": authority.issue_cert("caller.test", common_name="north"),
        "south": authority.issue_cert("caller.test", common_name="south"),
        "untrusted": trustme.CA().issue_cert("caller.test", common_name="north"),
    }
    for name, certificate in certificates.items():
        certificate.cert_chain_pems[0].write_to_path(directory / name)
        certificate.private_key_pem.write_to_path(directory / f"{name}.key")
    return directory


@pytest.fixture(scope="module")
def token_server(key_directory):
    settings = build_file_settings(key_directory, [*TLS_SETTINGS, "tokens"])
    with start_server(key_directory / "token.db", **settings) as address:
        yield address


@pytest.fixture(scope="module")
def mutual_tls_server(key_directory):
    settings = build_file_settings(key_directory, [*TLS_SETTINGS, "client_ca"])
    with start_server(key_directory / "mutual.db", **settings) as address:
        yield address


@pytest.fixture(scope="module")
def proxied_run_stub(key_directory):
    with (
        start_server(key_directory / "proxy.db", behind_proxy=True, tenant_header="X-Tenant") as address,
        grpc.insecure_channel(address) as channel,
    ):
        yield runs_pb2_grpc.RunServiceStub(channel)


def build_file_settings(key_directory, names):
    return {name: key_directory / FILE_NAME_BY_SETTING[name] for name in names}


def create_certificate_client(address, key_directory, name):
    """Return a client that presents the certificate `name`, or none if that is None."""
    if name is None:
        return Client(address, Credentials(ca=key_directory / "ca"))
    credentials = Credentials(ca=key_directory / "ca", cert=key_directory / name, key=key_directory / f"{name}.key")
    return Client(address, credentials)


def assert_tenants_are_isolated(north, south, mission):
    north.start_run(mission, run_id="landing")
    north.advisors.create("yard")
    assert list(south.list_runs()) == []
    for call in (
        lambda: south.get_run("landing"),
        lambda: south.observe("landing", Report(step=1, done={})),
        lambda: next(south.watch_run("landing")),
        lambda: south.delete_run("landing"),
        lambda: south.advisors.list_models("yard"),
        lambda: south.advisors.delete("yard"),
    ):
        with pytest.raises(NotFound):
            call()
    south.start_run(mission, run_id="landing")
    south.observe("landing", Report(step=1, done={}))
    assert north.get_run("landing").decision.step == 1


def test_tokens_isolate_tenants(token_server, key_directory, seaport):
    with (
        Client(token_server, Credentials(NORTH_TOKEN, key_directory / "ca")) as north,
        Client(token_server, Credentials(SOUTH_TOKEN, key_directory / "ca")) as south,
    ):
        assert_tenants_are_isolated(north, south, seaport)


@pytest.mark.parametrize("token", ["x", None])
def test_unknown_token_is_rejected_for_every_call_style(token_server, key_directory, token):
    with Client(token_server, Credentials(token, key_directory / "ca")) as client:
        for responses in (client.list_runs(), client.watch_run("landing"), client.drive_run("a", [Report(step=1)])):
            with pytest.raises(Unauthenticated):
                next(responses)


def test_plaintext_client_gets_a_hint_about_tls(token_server):
    with Client(token_server, Credentials(NORTH_TOKEN)) as client, pytest.raises(Unavailable, match="TLS"):
        client.get_run("landing")


def test_health_check_needs_no_token(token_server, key_directory):
    with Credentials(ca=key_directory / "ca").create_channel(token_server) as channel:
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert response.status == health_pb2.HealthCheckResponse.SERVING


def test_reflection_needs_a_token(token_server, key_directory):
    with (
        Credentials(ca=key_directory / "ca").create_channel(token_server) as channel,
        pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"),
    ):
        ProtoReflectionDescriptorDatabase(channel).get_services()


def test_command_line_reads_credentials_from_the_environment(token_server, key_directory, monkeypatch):
    monkeypatch.setenv("STRATAGEM_CA", str(key_directory / "ca"))
    assert main(["plan", "seaport", "--server", token_server]) == 1
    monkeypatch.setenv("STRATAGEM_TOKEN", NORTH_TOKEN)
    assert main(["plan", "seaport", "--server", token_server]) == 0


def test_client_certificates_isolate_tenants(mutual_tls_server, key_directory, seaport):
    with (
        create_certificate_client(mutual_tls_server, key_directory, "north") as north,
        create_certificate_client(mutual_tls_server, key_directory, "south") as south,
    ):
        assert_tenants_are_isolated(north, south, seaport)


@pytest.mark.parametrize("name", ["untrusted", "server", None])
def test_client_without_a_trusted_named_certificate_is_rejected(mutual_tls_server, key_directory, name):
    with (
        create_certificate_client(mutual_tls_server, key_directory, name) as client,
        pytest.raises((Unavailable, Unauthenticated)),
    ):
        client.get_run("landing")


def test_proxy_header_selects_the_tenant(proxied_run_stub):
    request = runs_pb2.StartRunRequest(mission_text="{events: {a: {p: 1}}, goals: [{node: a}]}")
    proxied_run_stub.StartRun(request, metadata=[("x-tenant", "north")])
    run_counts = [
        len(proxied_run_stub.ListRuns(runs_pb2.ListRunsRequest(), metadata=[("x-tenant", tenant)]).run_ids)
        for tenant in ("north", "south")
    ]
    assert run_counts == [1, 0]


@pytest.mark.parametrize("metadata", [[], [("x-tenant", "north"), ("x-tenant", "south")]])
def test_missing_or_repeated_proxy_header_is_rejected(proxied_run_stub, metadata):
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        proxied_run_stub.ListRuns(runs_pb2.ListRunsRequest(), metadata=metadata)


@pytest.mark.parametrize("names", [[], TLS_SETTINGS, ["tokens"]])
def test_public_address_needs_both_tls_and_authentication(key_directory, names):
    with pytest.raises(InvalidInput, match="not a loopback address"):
        Authenticator(ServerSettings(listen="[::]:1", **build_file_settings(key_directory, names)))


@pytest.mark.parametrize("name", ["tokens", "client_ca"])
def test_public_address_is_allowed_with_tls_and_authentication(key_directory, name):
    settings = ServerSettings(listen="0.0.0.0:1", **build_file_settings(key_directory, [*TLS_SETTINGS, name]))
    assert Authenticator(settings).load_credentials() is not None


def test_public_address_is_allowed_behind_a_proxy():
    assert Authenticator(ServerSettings(listen="0.0.0.0:1", behind_proxy=True)).load_credentials() is None


@pytest.mark.parametrize("text", ["", "north short", f"a {NORTH_TOKEN}\nb {NORTH_TOKEN}", NORTH_TOKEN])
def test_invalid_token_file_is_rejected_without_being_quoted(tmp_path, text):
    (tmp_path / "tokens").write_text(text)
    with pytest.raises(InvalidInput) as error_info:
        Authenticator(ServerSettings(tokens=tmp_path / "tokens"))
    assert NORTH_TOKEN not in str(error_info.value)


@pytest.mark.parametrize(
    ("setting", "file_name", "message"),
    [
        ("client_ca", "tokens", "holds no certificate"),
        ("tls_cert", "server.key", "holds no certificate"),
        ("tls_key", "north.key", "is not the private key"),
    ],
)
def test_error_names_an_invalid_pem_file(key_directory, setting, file_name, message):
    settings = build_file_settings(key_directory, TLS_SETTINGS) | {setting: key_directory / file_name}
    with pytest.raises(InvalidInput, match=f"{file_name}: {message}"):
        Authenticator(ServerSettings(**settings)).load_credentials()
