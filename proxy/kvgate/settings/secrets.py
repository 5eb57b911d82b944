"""Secrets, given in place or as `env:NAME` or `file:PATH`. Clients' keys are kept as hashes."""

import hashlib
import os
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, SecretStr, ValidationInfo

from kvgate.settings.source import decode
from kvgate.settings.values import is_excused, locate


def key_digest(key: str) -> str:
    # A header may hold any bytes, and aiohttp hands the odd ones over as surrogates.
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def resolve(value: Any, info: ValidationInfo) -> str:
    """The secret that a value holds or points to."""
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    if not isinstance(value, str | None):
        raise ValueError("must be text, with no space after the colon of env:, file: or sha256:")
    text = (value or "").strip()
    kind, _, target = text.partition(":")
    match kind.lower():
        case "env":
            return _from_environment(target.strip(), info)
        case "file":
            return _from_file(target.strip(), info)
    if not text:
        raise ValueError("is empty")
    if re.fullmatch(r"\$\{.*\}|\$[A-Z_][A-Z0-9_]*", text):
        raise ValueError("is not expanded as in a shell: write env:NAME")
    return value or ""


def _from_environment(name: str, info: ValidationInfo) -> str:
    if secret := os.environ.get(name, "").strip():
        return secret
    # What does not look like a variable's name may be the secret itself.
    shown = name if re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) else "that it names"
    if shown == name and is_excused(f"env:{name}", info):
        return _stand_in(name)
    raise ValueError(f"the variable {shown} is {'empty' if name in os.environ else 'not set'}")


def _from_file(name: str, info: ValidationInfo) -> str:
    path = locate(name, info)
    (info.context or {}).get("secret_files", set()).add(path)
    try:
        secret = decode(path.read_bytes()).strip()
    except OSError as error:
        if is_excused(f"file:{path}", info):
            return _stand_in(str(path))
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"{path} is not text") from None
    if not secret:
        raise ValueError(f"{path} is empty")
    return secret


def _stand_in(source: str) -> str:
    """Passes for a key and for a store's URL. One source has one, so a shared key is found."""
    return f"unix:///{key_digest(source)}"


def _trimmed(value: Any, info: ValidationInfo) -> str:
    """Neither a URL nor a key in a header can start or end with a space."""
    return resolve(value, info).strip()


def _key(value: Any, info: ValidationInfo) -> str:
    key = _trimmed(value, info)
    if not re.fullmatch(r"[!-~]+", key):
        raise ValueError(
            "must be one key in plain ASCII, with no spaces, line breaks or curly quotes"
        )
    return key


def client_key_digest(value: Any, info: ValidationInfo) -> str:
    key = _key(value, info)
    if not key.lower().startswith("sha256:"):
        return key_digest(key)
    digest = key.lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise ValueError("sha256: must be followed by 64 hex digits, as `kvgate keygen` prints")
    if digest == key_digest(""):
        raise ValueError("is the hash of an empty key")
    return digest


Secret = Annotated[SecretStr, BeforeValidator(_trimmed)]
UpstreamKey = Annotated[SecretStr, BeforeValidator(_key)]
KeyDigest = Annotated[SecretStr, BeforeValidator(client_key_digest)]
