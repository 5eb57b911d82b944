import os

import pytest

from kvgate.settings import SettingsError, load_settings


@pytest.fixture(autouse=True)
def _no_outside_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("KVGATE_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def load(tmp_path):
    """Loads text or bytes as a settings file."""

    def load(content, overrides=None):
        path = tmp_path / "kvgate.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(path, overrides)

    return load


@pytest.fixture
def refusal(load, tmp_path):
    """The message for a file that must be refused, less the folder's name."""

    def refusal(content, overrides=None):
        with pytest.raises(SettingsError) as caught:
            load(content, overrides)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal
