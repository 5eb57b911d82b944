"""A body that is passed on unchecked, in shadow mode or to one of `extra_routes`.

It goes as it came, but for what would reach into another tenant's caches.
"""

import re
from dataclasses import dataclass

from kvgate.api import Body, Piece, make_ids_private
from kvgate.api.codec import load_body
from kvgate.outcome import Refusal
from kvgate.settings import Mode, Tenant
from kvgate.tenancy.salts import salt_for, scope_of

_FORM_MODEL = re.compile(
    rb'form-data; name="model"\r\n(?:[^\r\n]{1,200}\r\n){0,3}\r\n([ -~]{1,256})'
)
_PROMPT_FIELDS = ("messages", "prompt", "input", "token_ids")


@dataclass(slots=True)
class Unread:
    raw: bytes
    model: str | None = None
    fields: Body | None = None  # if it is a JSON object
    is_changed: bool = False

    def pieces(self) -> list[Piece]:
        return self.fields.pieces() if self.fields and self.is_changed else [self.raw]


def skim(tenant: Tenant, secret: str, raw: bytes) -> Unread:
    """Takes JSON, a form, or anything else."""
    try:
        fields = load_body(raw)
        name, salt = fields.get("model"), fields.get("cache_salt")
    except Refusal:
        if tenant.cache_salt is not None and _may_name_a_cache(raw):
            raise
        return Unread(raw, (found := _FORM_MODEL.search(raw)) and found[1].decode())
    body = Unread(raw, name if isinstance(name, str) and name else None, fields)
    # A trial leaves the cache as it is without kvgate.
    needs_salt = tenant.mode is not Mode.SHADOW and not fields.keys().isdisjoint(_PROMPT_FIELDS)
    if salt or needs_salt:
        ours = salt_for(tenant, secret, str(salt) if salt else None)
        if tenant.cache_salt is not None and ours is not None:
            fields["cache_salt"], body.is_changed = ours, True
    body.is_changed |= make_ids_private(fields, scope_of(tenant, secret))
    return body


def _may_name_a_cache(raw: bytes) -> bool:
    """vLLM reads some JSON that we do not: with NaN in it, or in UTF-16, or past our limits."""
    return raw[:1024].lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1] in (b"{", b"") and (
        any(mark in raw for mark in (b"cache_salt", b"uuid", b"\\u00", b"\0"))
    )
