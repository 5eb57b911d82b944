"""Settings: the models, and loading them from flags, the environment and a YAML file."""

from kvgate.settings.api_keys import ApiKey
from kvgate.settings.errors import SettingsError
from kvgate.settings.load import load_settings
from kvgate.settings.members import Member
from kvgate.settings.model import (
    Limits,
    ModelSettings,
    QueueSettings,
    Settings,
    StoreSettings,
    Timeouts,
    UpstreamSettings,
)
from kvgate.settings.secrets import key_digest
from kvgate.settings.tenants import DEFAULT_TENANT, ContextOverflow, Holder, Mode, Tenant

__all__ = [
    "DEFAULT_TENANT",
    "ApiKey",
    "ContextOverflow",
    "Holder",
    "Limits",
    "Member",
    "Mode",
    "ModelSettings",
    "QueueSettings",
    "Settings",
    "SettingsError",
    "StoreSettings",
    "Tenant",
    "Timeouts",
    "UpstreamSettings",
    "key_digest",
    "load_settings",
]
