"""The kinds of value that settings take, and the base of every section.

Values arrive as text, from the file and the environment alike, and a field's type decides how to
read them. No error here repeats its input, since any value may be a misplaced secret.
"""

import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from kvgate.settings.errors import inner_section
from kvgate.settings.source import BLANK

NeedsValue = object()  # marks a list or a table whose absence opens a door


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, data: Any) -> Any:
        """A key that is blank or null has its default, unless that would mean something else."""
        if not isinstance(data, dict):
            return {} if data is None or data is BLANK else data
        fields = cls.model_fields
        return {k: v for k, v in data.items() if k not in fields or not _is_unset(fields[k], v)}

    @field_validator("*", mode="before")
    @classmethod
    def _not_blank(cls, value: Any) -> Any:
        if value is BLANK:
            raise ValueError("has no value; give one, remove the key, or write null for none")
        return value


def _is_unset(field: FieldInfo, value: Any) -> bool:
    """Where null means "none", as for a limit, a blank must not pass for it."""
    takes_null = type(None) in get_args(field.annotation)
    if value is BLANK:
        is_heading = inner_section(field.annotation) is not None
        return NeedsValue not in field.metadata and (is_heading or not takes_null)
    return value is None and not takes_null


def _whole_number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = _plain_space(value).strip().replace("_", "")
    if re.fullmatch(r"\d{1,3}([, ]\d{3})+", text):
        return re.sub("[, ]", "", text)
    # 200.000 is left out: it is two hundred to some readers and two hundred thousand to others.
    if re.fullmatch(r"[+-]?\d{1,20}(\.0|(\.\d+)?[eE]\+?\d{1,2})?", text):
        number = Decimal(text)
        if number == int(number):
            return int(number)
    raise ValueError("must be a whole number, such as 8000 or 100_000")


def _byte_size(value: Any) -> Any:
    if not isinstance(value, str) or not value.strip().lower().endswith("b"):
        return _whole_number(value)
    # pydantic would read the start of "1,5 GiB" and ignore the rest.
    if re.fullmatch(r"\d+(\.\d+)?\s*[a-zA-Z]+", value.strip()):
        try:
            return int(TypeAdapter(ByteSize).validate_python(value))
        except ValidationError:
            pass
    raise ValueError("must be a size, such as 1048576 or 32MiB")


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _plain_space(value: Any) -> Any:
    return value.replace("\N{NO-BREAK SPACE}", " ") if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError("must not hold control characters")
    return name


def _member_header(name: str) -> str:
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise ValueError("must be a header's name, such as X-OpenWebUI-User-Email")
    if name.lower() in ("authorization", "proxy-authorization", "x-api-key", "cookie"):
        raise ValueError("names a header that holds a secret, which the log would then show")
    return name


def locate(path: str | Path, info: ValidationInfo) -> Path:
    """A relative path starts from the settings file's folder, wherever kvgate was started."""
    folder: Path = (info.context or {}).get("folder", Path())
    try:
        return (folder / Path(path).expanduser()).absolute()
    except RuntimeError:
        raise ValueError("starts with a ~ that names no home folder") from None


def is_excused(what: str, info: ValidationInfo) -> bool:
    """Whether this may be absent, since the settings are only being checked. If so, it is noted."""
    if (absent := (info.context or {}).get("absent")) is not None:
        absent.add(what)
    return absent is not None


def _existing_file(given: Path, info: ValidationInfo) -> Path:
    path = locate(given, info)
    try:
        path.open("rb").close()
    except OSError as error:
        # A file that is named from the settings' folder travels with them.
        if given.expanduser().is_absolute() and is_excused(str(path), info):
            return path
        raise ValueError(f"cannot read {str(path)[:200]!r}: {error.strerror}") from None
    return path


WholeNumber = BeforeValidator(_whole_number)
AnyCase = BeforeValidator(_lower)
OneOrMany = BeforeValidator(_as_list)

# The upper bound keeps sums exact in the floats that the store's scripts use.
Count = Annotated[int, Field(gt=0, le=10**12), WholeNumber]
Bytes = Annotated[int, Field(gt=0, le=2**50), BeforeValidator(_byte_size)]
Port = Annotated[int, Field(ge=0, le=65535), WholeNumber]
Seconds = Annotated[float, Field(gt=0, le=10**7)]
Weight = Annotated[float, Field(ge=1e-6, le=1e9)]
Wait = Annotated[float, Field(ge=0, le=10**7)]
Name = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1),
    BeforeValidator(_plain_space),
    AfterValidator(_printable),
]
HeaderName = Annotated[Name, AfterValidator(_member_header)]
Names = Annotated[frozenset[Name], OneOrMany]
Located = Annotated[Path, AfterValidator(locate)]
ExistingFile = Annotated[Path, AfterValidator(_existing_file)]
