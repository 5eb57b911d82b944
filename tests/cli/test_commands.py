import os
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from kvgate.cli import app
from kvgate.settings import Settings
from kvgate.tenancy import Keyring


def kvgate(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_version():
    assert kvgate("--version").stdout == f"kvgate {version('kvgate')}\n"


def test_keygen_prints_a_new_key_with_the_hash_that_admits_it():
    _, key, _, digest = kvgate("keygen").stdout.split()
    keyring = Keyring(Settings.model_validate({"tenants": {"a": {"api_keys": [digest]}}}))
    assert keyring.identify({"x-api-key": key}).name == "a"
    assert key not in kvgate("keygen").stdout


def test_the_command_starts_without_heavy_imports():
    loaded = python("-c", "import sys, kvgate.cli; print(*sys.modules)").stdout.split()
    assert "typer" in loaded
    assert not {"aiohttp", "numpy", "pydantic", "redis", "transformers", "uvloop"} & set(loaded)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "give --upstream"),
        (["--config", "absent.yaml"], "absent.yaml: cannot read the settings"),
        (["--upstream", "ftp://127.0.0.1"], "command line: upstreams[0].url: must start with"),
        (["--upstream", "127.0.0.1:1", "--port", "70000"], "command line: listen.port"),
        (["--upstream", "127.0.0.1:1", "--port", "8081"], "is 8081, and so is listen.port"),
    ],
)
def test_bad_settings_end_serve_with_one_line_and_status_2(arguments, expected):
    result = kvgate("serve", *arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert expected in result.stderr


def test_a_port_in_use_ends_serve_with_status_1(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        config = tmp_path / "kvgate.yaml"
        config.write_text(f"upstreams: [127.0.0.1:{port}]\nadmin: {{port: 0}}")
        result = python("-m", "kvgate", "serve", "--port", port, KVGATE_CONFIG=str(config))
    assert result.returncode == 1
    assert str(port) in result.stderr
    assert "Traceback" not in result.stderr


def test_the_open_file_limit_is_raised_to_the_hard_one():
    script = (
        "from resource import *; from kvgate.cli.process import raise_open_file_limit\n"
        "setrlimit(RLIMIT_NOFILE, (64, 200)); raise_open_file_limit()\n"
        "print(*getrlimit(RLIMIT_NOFILE))"
    )
    assert python("-c", script).stdout == "200 200\n"
