"""A vLLM behind TLS with certificates of its own, or on a Unix socket."""

import shutil
import ssl
import subprocess

import pytest
from aiohttp import web
from pydantic import ValidationError

from kvgate.settings import Settings
from kvgate.sizing.survey import survey
from tests.support import behaviours as do
from tests.support.gate import settings_for
from tests.support.waiting import until


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Certificates that signed themselves, and their keys."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for name, flags in (("vllm", "-nodes"), ("gate", "-nodes"), ("locked", "-passout pass:word")):
        flags += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        flags += f" -keyout {name}.key -out {name}.pem"
        subprocess.run(f"{command} {flags}".split(), cwd=folder, check=True, capture_output=True)
    return folder


def tls_in(folder, **names):
    return {key: str(folder / name) for key, name in names.items()}


async def assert_works(gate):
    await gate.all_up()
    assert (await gate.chat()).outcome == "ok"
    assert len((await gate.chat(stream=True)).events) == do.NUM_OUTPUT_TOKENS + 1
    (checkup,) = await survey(gate.proxy.settings, seconds=0)
    assert checkup.problem is None


async def test_a_private_authority_and_a_client_certificate(start_gate, start_vllm, pem):
    theirs = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem / "gate.pem")
    theirs.verify_mode = ssl.CERT_REQUIRED
    theirs.load_cert_chain(pem / "vllm.pem", pem / "vllm.key")
    vllm = await start_vllm(tls=theirs)
    gate = await start_gate(vllm, wait=False)
    await until(lambda: "certificate verify failed" in gate.proxy.problem)

    tls = tls_in(pem, ca_file="vllm.pem", cert_file="gate.pem", key_file="gate.key")
    gate.proxy.reconfigure(settings_for({"url": vllm.url, "tls": tls}))
    await assert_works(gate)


def test_the_files_are_watched_for_a_renewal(pem):
    tls = tls_in(pem, ca_file="vllm.pem", cert_file="gate.pem", key_file="gate.key")
    data = {"upstreams": [{"url": "https://h", "tls": tls}]}
    settings = Settings.model_validate(data, context={"secret_files": set()})
    assert set(map(str, settings.secret_files)) == set(tls.values())


@pytest.mark.parametrize(
    ("url", "names", "cause"),
    [
        ("https://h", {"ca_file": "gate.key"}, "holds no PEM certificate"),
        ("https://h", {"key_file": "gate.key"}, "needs a cert_file"),
        ("https://h", {"cert_file": "gate.pem", "key_file": "vllm.key"}, "its own key"),
        ("https://h", {"cert_file": "locked.pem", "key_file": "locked.key"}, "needs a password"),
        ("http://h", {"ca_file": "vllm.pem"}, "needs a url that starts with https"),
    ],
)
def test_certificates_that_cannot_work_are_refused(pem, url, names, cause):
    with pytest.raises(ValidationError, match=cause):
        settings_for({"url": url, "tls": tls_in(pem, **names)})


async def test_a_unix_socket(start_gate, vllm, tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "v 1"
    gate = await start_gate({"url": f"unix://{path}"}, wait=False)
    await until(lambda: gate.proxy.problem == f"{path}: the connection was refused")
    await web.UnixSite(vllm._runner, path).start()
    await assert_works(gate)


@pytest.mark.parametrize("url", ["unix:///run/v.sock", "unix:/run/v.sock", "UNIX:///run/v.sock/v1"])
def test_a_sockets_address_is_normalised_and_named(url):
    (upstream,) = settings_for({"url": url}).upstreams
    assert (upstream.url, upstream.name) == ("unix:///run/v.sock", "/run/v.sock")


@pytest.mark.parametrize(
    ("upstream", "cause"),
    [
        ({"url": "unix://v.sock"}, "whole path"),
        ({"url": "/run/v.sock"}, "unix:///run/vllm.sock"),
        ({"url": "unix:///run/v.sock", "discover": "dns"}, "needs a url with a host name"),
    ],
)
def test_a_sockets_address_that_cannot_work_is_refused(upstream, cause):
    with pytest.raises(ValidationError, match=cause):
        settings_for(upstream)
