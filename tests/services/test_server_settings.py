"""Server settings come from flags and environment variables, and unusable ones are rejected."""

import pytest

from stratagem.agent import InvalidInput
from stratagem.services.server.config import ServerSettings, list_setting_specs
from tests.support.environment import start_server


def test_each_setting_has_matching_names_and_help():
    for spec in list_setting_specs():
        assert spec.variable == "STRATAGEM_" + spec.flag.removeprefix("--").replace("-", "_").upper()
        assert spec.help


def test_variable_applies_without_a_flag(monkeypatch):
    monkeypatch.setenv("STRATAGEM_MAX_RUNS", "5")
    monkeypatch.setenv("STRATAGEM_BEHIND_PROXY", "true")
    settings = ServerSettings.from_flags({"behind_proxy": None})
    assert (settings.max_runs, settings.behind_proxy) == (5, True)


def test_flag_takes_precedence_over_its_variable(monkeypatch):
    monkeypatch.setenv("STRATAGEM_MAX_RUNS", "5")
    assert ServerSettings.from_flags({"max_runs": "7"}).max_runs == 7


def test_error_names_the_invalid_variable(monkeypatch):
    monkeypatch.setenv("STRATAGEM_MAX_RUNS", "many")
    with pytest.raises(InvalidInput, match="STRATAGEM_MAX_RUNS: expected an integer"):
        ServerSettings.from_flags({})


def test_empty_flag_does_not_disable_authentication():
    with pytest.raises(InvalidInput, match="--tokens: is empty"):
        ServerSettings.from_flags({"tokens": ""})


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        ({"tls_cert": "server.pem"}, "require each other"),
        ({"client_ca": "ca.pem"}, "requires TLS"),
        ({"tenant_header": "X-Tenant"}, "requires --behind-proxy"),
    ],
)
def test_incomplete_security_settings_are_rejected(flags, pattern):
    with pytest.raises(InvalidInput, match=pattern):
        ServerSettings.from_flags(flags)


def test_repr_omits_the_store_url():
    assert "hunter22" not in repr(ServerSettings(store="postgresql://me:hunter22@localhost/runs"))


def test_two_servers_cannot_share_a_port(address, tmp_path):
    with pytest.raises(InvalidInput, match="cannot listen"), start_server(tmp_path / "runs.db", listen=address):
        pass


@pytest.mark.parametrize(("listen", "pattern"), [("0.0.0.0:0", "--behind-proxy"), ("50051", "HOST:PORT")])
def test_unprotected_or_malformed_address_is_rejected(tmp_path, listen, pattern):
    with pytest.raises(InvalidInput, match=pattern), start_server(tmp_path / "runs.db", listen=listen):
        pass
