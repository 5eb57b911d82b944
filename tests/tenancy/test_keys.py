import pytest
from multidict import CIMultiDict

from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Settings, key_digest
from kvgate.tenancy import Keyring, client_key

TENANTS = {"a": {"api_keys": ["sk-a"]}, "b": {"api_keys": [f"sha256:{key_digest('sk-b')}"]}}


def identify(headers, **settings):
    keyring = Keyring(Settings.model_validate({"tenants": TENANTS, **settings}))
    return keyring.identify(CIMultiDict(headers)).name


@pytest.mark.parametrize(
    ("headers", "name"),
    [
        ({"Authorization": "Bearer sk-a"}, "a"),
        ({"authorization": "bearer  sk-b "}, "b"),
        ({"X-Api-Key": "sk-b"}, "b"),
        ({"Authorization": "Bearer placeholder", "x-api-key": "sk-a"}, "a"),
        ({"Authorization": "Bearer sk-a", "x-team": "b"}, "a"),
    ],
)
def test_a_key_names_its_tenant(headers, name):
    assert identify(headers) == name


@pytest.mark.parametrize(
    "value",
    ["", "Bearer", "Bearer SK-A", "Basic sk-a", "Bearer \udcff", f"Bearer {key_digest('sk-b')}"],
    ids=ascii,
)
def test_anything_else_is_refused(value):
    with pytest.raises(Refusal) as caught:
        identify({"Authorization": value})
    assert caught.value.outcome is Outcome.INVALID_API_KEY


def test_without_tenants_any_caller_is_the_default_tenant():
    keyring = Keyring(Settings())
    assert keyring.open
    assert keyring.identify({}).name == "default"


def test_a_trusted_header_names_the_tenant_in_place_of_a_key():
    assert identify({"X-Team": "b", "x-api-key": "sk-a"}, tenant_header="x-team") == "b"
    assert identify({"x-api-key": "sk-a"}, tenant_header="x-team") == "a"
    with pytest.raises(Refusal, match="names no known tenant"):
        identify({"x-team": "c", "x-api-key": "sk-a"}, tenant_header="x-team")


def test_the_clients_key_comes_from_either_header():
    assert client_key({"Authorization": "Bearer k"}) == client_key({"x-api-key": "k"}) == "k"
    assert client_key({}) is None
