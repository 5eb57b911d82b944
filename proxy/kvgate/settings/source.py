"""Reading YAML as people and editors write it.

Every scalar but null stays text, so a tenant named `no` and the key `0123` survive. The line of
each key is kept for error messages.
"""

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from kvgate.settings.errors import KeyPath, SettingsError, dotted, looks_like_a_setting

_TAG = "tag:yaml.org,2002:"
_MAX_DEPTH = 8  # settings go four deep; an alias that holds itself goes on for ever
_MAX_VALUES = 1_000_000  # aliases of aliases multiply
_QUOTE_HINT = "put quotes around a value that starts with a symbol"
_SPACES = str.maketrans({"\N{NO-BREAK SPACE}": " ", "\t": "  "})

BLANK = object()  # the value of a key with nothing after it, which unlike `null` may be a slip


@dataclass(slots=True)
class Document:
    name: str
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def where(self, path: KeyPath) -> str:
        while path and path not in self.lines:
            path = path[:-1]
        return f"{self.name}, line {self.lines[path]}" if path else self.name


def decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return raw.decode("utf-32")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16")
    if 0 in raw[:2]:
        return raw.decode("utf-16-be" if raw[0] == 0 else "utf-16-le")
    return raw.decode("utf-8-sig")


def read_file(path: Path) -> Document:
    try:
        raw = path.read_bytes()
        text = decode(raw)
    except OSError as error:
        raise SettingsError(f"{path}: cannot read the settings: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None
    # A file is empty for a moment while it is rewritten, and that must not reset every limit.
    if not text.strip():
        raise SettingsError(f"{path}: the file is empty")
    document = parse(text, str(path))
    if document.data is None:
        document.data = {}
    if not isinstance(document.data, dict):
        raise SettingsError(f"{path}: must hold `key: value` entries, with a space after the colon")
    return document


def parse(text: str, name: str) -> Document:
    document = Document(name)
    text = re.sub(r"\r\n?", "\n", text)
    _check_indentation(text, name)
    if text.lstrip().startswith("```"):
        raise SettingsError(f"{name}: starts with ```; remove the Markdown fence around the YAML")
    try:
        if node := yaml.compose(_plain_spaces(text), yaml.SafeLoader):
            document.data = _build(node, (), document)
    except yaml.MarkedYAMLError as error:
        raise SettingsError(_syntax_message(error, name)) from None
    except yaml.reader.ReaderError as error:
        line = text.translate(_SPACES).count("\n", 0, error.position) + 1
        raise SettingsError(f"{name}, line {line}: holds a control character") from None
    except RecursionError:
        raise SettingsError(f"{name}: nested too deeply") from None
    return document


def _plain_spaces(text: str) -> str:
    """YAML forbids tabs, and takes the no-break spaces of a pasted web page for letters.

    So both become spaces, except between quotes, where they may be part of a secret.
    """
    plain = text.translate(_SPACES)
    if plain == text:
        return text
    # For each character of `plain`, the one that it came from. A tab's second space has none.
    written = [piece for each in text for piece in ((each, "") if each == "\t" else each)]
    pieces = list(plain)
    for token in yaml.scan(plain, yaml.SafeLoader):
        if isinstance(token, yaml.ScalarToken) and token.style in ("'", '"'):
            quoted = slice(token.start_mark.index, token.end_mark.index)
            pieces[quoted] = written[quoted]
    return "".join(pieces)


def _check_indentation(text: str, name: str) -> None:
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    tabbed = re.search(r"^ *\t[ \t]*[^\s#]", text, re.MULTILINE)
    if tabbed and re.search(r"^ [ \t]*[^\s#]", text, re.MULTILINE):
        line = text.count("\n", 0, tabbed.start()) + 1
        raise SettingsError(
            f"{name}, line {line}: indented with a tab, where other lines have spaces; use spaces"
        )


def _syntax_message(error: yaml.MarkedYAMLError, name: str) -> str:
    # PyYAML's own text quotes the line, and some of its problems quote a word.
    problem = error.problem or ""
    if re.search("alias|anchor|tag|cannot start any token", f"{error.context} {problem}"):
        problem = _QUOTE_HINT
    elif error.context and error.context_mark:
        problem = f"{error.context} from line {error.context_mark.line + 1}, {problem}"
    line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
    return f"{name}{line}: not valid YAML: {problem}"


def _fault(document: Document, node: yaml.Node, cause: str) -> SettingsError:
    return SettingsError(f"{document.name}, line {node.start_mark.line + 1}: {cause}")


def _build(node: yaml.Node, path: KeyPath, document: Document) -> Any:
    if len(path) > _MAX_DEPTH or len(document.lines) > _MAX_VALUES:
        raise _fault(document, node, "nested too deeply")
    if not node.tag.startswith(_TAG):
        raise _fault(document, node, f"YAML tags are not read; {_QUOTE_HINT}")
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == f"{_TAG}null" else node.value
    if isinstance(node, yaml.MappingNode):
        return _build_mapping(node, path, document)
    items = []
    for index, item in enumerate(node.value):
        document.lines[(*path, index)] = item.start_mark.line + 1
        items.append(_build(item, (*path, index), document))
    return items


def _build_mapping(node: yaml.MappingNode, path: KeyPath, document: Document) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key_node, value_node in node.value:
        if not isinstance(key_node, yaml.ScalarNode):
            raise _fault(document, key_node, f"a key must be plain text; {_QUOTE_HINT}")
        key = key_node.value.strip()
        here = (*path, key)
        if key in own:
            shown = dotted(here) if looks_like_a_setting(key) or len(path) == 1 else "this key"
            raise _fault(document, key_node, f"{shown} is already on line {document.lines[here]}")
        document.lines[here] = key_node.start_mark.line + 1
        value = _build(value_node, here, document)
        if key_node.tag != f"{_TAG}merge":
            own[key] = BLANK if value is None and not value_node.value else value
            continue
        for source in value if isinstance(value, list) else [value]:
            if not isinstance(source, dict):
                raise _fault(document, key_node, "<< must name `key: value` entries to merge")
            merged = source | merged
    return merged | own
