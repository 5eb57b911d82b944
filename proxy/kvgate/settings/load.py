"""Joins the sources: flags beat `KVGATE_*` variables, which beat the file."""

import logging
import os
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, EnvSettingsSource

from kvgate.settings.errors import KeyPath, SettingsError, closest, explain
from kvgate.settings.migrate import validated
from kvgate.settings.model import Settings
from kvgate.settings.source import BLANK, Document, parse, read_file

logger = logging.getLogger(__name__)

_PREFIX = "KVGATE_"
_MAX_FAULTS = 20
_GUARDING_KEYS = ("tenants", "tenant_defaults", "limits", "admin", "store", "state_dir")

Tree = dict[str, Any]


def load_settings(
    path: Path | None, overrides: Tree | None = None, absent: set[str] | None = None
) -> Settings:
    """`overrides` has the file's shape. Entries merge key by key, and a list replaces a list.

    With `absent`, secrets and files that only the proxy's own machine may have are added to it, in
    place of an error. Such settings are for checking, and not for serving.
    """
    file = read_file(path) if path else Document("settings", {})
    variables, flags = _read_environment(), overrides or {}
    data = _merge(_merge(file.data, variables), flags)
    try:
        folder = path.parent if path else Path()
        return validated(data, {"folder": folder, "secret_files": set(), "absent": absent})
    except ValidationError as error:
        faults = [explain(details, Settings) for details in error.errors()]
    # A list whose only item is bad is also reported as too short: keep the cause alone.
    parents = {key_path[:-1] for key_path, _ in faults if isinstance(key_path[-1], int)}
    lines = [
        f"{_origin(key_path, flags, variables) or file.where(key_path)}: {message}"
        for key_path, message in faults
        if key_path not in parents
    ]
    if len(lines) > _MAX_FAULTS:
        lines[_MAX_FAULTS:] = [f"and {len(lines) - _MAX_FAULTS} more"]
    raise SettingsError("\n".join(lines))


class _Environment(EnvSettingsSource):
    def decode_complex_value(self, field_name: str, field: FieldInfo | None, value: Any) -> Any:
        # YAML takes JSON too, and lets a list of one be written without brackets.
        if not value.strip():
            return BLANK
        return parse(value, f"the {_PREFIX} variable for {field_name}").data


def _read_environment() -> Tree:
    """Variables that name no setting are skipped, such as Kubernetes' `KVGATE_PORT=tcp://...`."""
    _warn_of_ignored_variables()
    # The source needs only the fields. As a BaseSettings, every model made would read variables.
    source = _Environment(
        cast(type[BaseSettings], Settings),
        case_sensitive=False,
        env_prefix=_PREFIX,
        env_nested_delimiter="__",
        env_ignore_empty=True,
    )
    try:
        variables = source()
    except ValueError as error:
        # pydantic-settings wraps whatever went wrong in an error that names only the field.
        cause = error.__cause__
        raise SettingsError(str(cause if isinstance(cause, SettingsError) else error)) from None
    # It describes a file, and deployments use KVGATE_VERSION for the release to install.
    variables.pop("version", None)
    return variables


def _warn_of_ignored_variables() -> None:
    for name, value in os.environ.items():
        key = name.removeprefix(_PREFIX).partition("__")[0].lower()
        if not name.startswith(_PREFIX):
            continue
        if key in Settings.model_fields:
            if not value and key in _GUARDING_KEYS:
                logger.warning("%s is empty, so it is ignored.", name)
        elif match := closest(key, Settings.model_fields, cutoff=0.85):
            logger.warning("%s is not a setting; did you mean %s?", name, _PREFIX + match.upper())


def _merge(base: Any, top: Any) -> Any:
    if top is BLANK and base is not None:
        return base  # as an empty variable does, it leaves what the file says
    if not (isinstance(base, dict) and isinstance(top, dict)):
        return top
    # Variables lose their letter case, so they find the tenant `Support` as `support`.
    spellings = {key.lower(): key for key in base}
    merged = dict(base)
    for key, value in top.items():
        key = key if key in base else spellings.get(key, key)
        merged[key] = _merge(base.get(key), value)
    return merged


def _origin(path: KeyPath, flags: Tree, variables: Tree) -> str | None:
    """Where the value came from, if not from the file."""
    if _follow(flags, path):
        return "command line"
    if not (keys := _follow(variables, path)):
        return None
    name = _PREFIX + "__".join(keys).upper()
    matches = (known for known in os.environ if f"{name}__".startswith(f"{known.upper()}__"))
    return max(matches, key=len, default=f"{name}__*")


def _follow(tree: Any, path: KeyPath) -> list[str]:
    """The keys that lead to the value at `path`, or to the list that holds it. Empty if absent."""
    keys = []
    for part in map(str, path):
        if not isinstance(tree, dict):
            break
        key = part if part in tree else part.lower()
        if key not in tree:
            return []
        keys.append(key)
        tree = tree[key]
    return keys
