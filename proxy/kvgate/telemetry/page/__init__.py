"""The status page: one document, with a policy that lets it run its own code and nothing else."""

import base64
import hashlib
from dataclasses import dataclass
from importlib.resources import files
from string import Template

_SCRIPTS = (
    *("dom", "words", "banner", "chart", "traffic"),
    *("replicas", "tenants", "trial", "key", "main"),
)


@dataclass(frozen=True)
class Page:
    body: bytes
    headers: dict[str, str]


def status_page() -> Page:
    style, script = _read("page.css"), "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    policy = (
        "default-src 'none'",
        f"script-src {_hash(script)}",
        f"style-src {_hash(style)}",
        "connect-src 'self'",
        "img-src data:",  # the empty icon, which keeps browsers from asking for one
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        # With these the browser refuses to parse any string as markup.
        "require-trusted-types-for 'script'",
        "trusted-types 'none'",
    )
    return Page(
        body=Template(_read("page.html")).substitute(style=style, script=script).encode(),
        headers={
            "Content-Type": "text/html; charset=utf-8",
            "Content-Security-Policy": "; ".join(policy),
            "X-Content-Type-Options": "nosniff",
            # The start-up link has a token in its address.
            "Referrer-Policy": "no-referrer",
            "Cache-Control": "no-store",
        },
    )


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
