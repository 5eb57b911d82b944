"""Writes the tables in docs/settings.md from the models: `python -m tests.settings.reference`."""

import inspect
from pathlib import Path

from pydantic import ByteSize

from kvgate.settings import Settings
from kvgate.settings.errors import sections

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"
MARK = "<!-- The rest is written by `python -m tests.settings.reference`. -->\n"
HEADINGS = {
    "upstreams": "upstreams[]",
    "models": "models.NAME",
    "tenants": "tenants.NAME",
    "members": "members.NAME",
    "api_keys": "api_keys[]",
}
LISTED_UNDER_A_TENANT = (("tenant_defaults", "member_defaults"), ("tenants", "members", "api_keys"))


def default(name, field):
    value = field.default
    if field.is_required():
        return "required"
    if value in (None, "", (), frozenset()):
        return ""
    if name.endswith("_bytes"):
        value = ByteSize(value).human_readable().replace(".0", "")
    return f"`{str(value).lower() if isinstance(value, bool) else str(value).removesuffix('.0')}`"


def table(fields):
    rows = [
        f"| `{name}` | {default(name, field)} | {' '.join(field.description.split())} |\n"
        for name, field in fields.items()
    ]
    return "".join(["| Key | Default | Meaning |\n|---|---|---|\n", *rows])


def reference():
    every = dict(sections(Settings))
    parts = []
    for path, section in every.items():
        fields = {
            k: v
            for k, v in section.model_fields.items()
            if (*path, k) not in every or k == "api_keys"
        }
        if path in LISTED_UNDER_A_TENANT:
            continue
        heading = ".".join(HEADINGS.get(key, key) for key in path)
        parts.append(f"### `{heading}`\n" if path else "### Top level\n")
        if path and section.__doc__:
            parts.append(f"{inspect.cleandoc(section.__doc__)}\n")
        if path == ("tenant_defaults",):
            parts.append("It also takes [`member_defaults`](#tenantsnamemember_defaults).\n")
        if section.__base__ in every.values():
            fields = {k: v for k, v in fields.items() if k not in section.__base__.model_fields}
        if fields:
            parts.append(table(fields))
    return "\n".join(parts)


def up_to_date_page():
    return f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n{reference()}"


if __name__ == "__main__":
    PAGE.write_text(up_to_date_page())
