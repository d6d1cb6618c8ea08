"""YAML 1.2, with the same words for numbers and switches as flags have."""

import re
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import MappingNode
from ruamel.yaml.scanner import Scanner

from purejaxppo.config.fields import FIELDS
from purejaxppo.config.text import Unquoted, unique

_SPACE, _BLANK = re.compile(r"[ \t]+"), re.compile(r"[ \t]+[#\n\0]")


class _Scanner(Scanner):
    def scan_to_next_token(self) -> None:
        """Skip tabs that don't indent a line. YAML allows those, but ruamel.yaml refuses them."""
        super().scan_to_next_token()
        while self.reader.peek() == "\t":
            text, at = self.reader.buffer, self.reader.pointer
            if not (text[at - self.reader.column : at].strip() or _BLANK.match(text, at)):
                raise ValueError(f"line {self.reader.line + 1} is indented by a tab. Use spaces.")
            self.reader.forward(len(_SPACE.match(text, at)[0]))  # type: ignore[index]
            super().scan_to_next_token()


class _Constructor(SafeConstructor):
    def word(self, node: Any) -> Any:
        """Keep a scalar as text, for `parse_word` to read later. So the key `on` stays a name."""
        start = node.start_mark
        if re.match(r"\d,0\d", start.buffer[max(start.pointer - 2, 0) : start.pointer + 2]):
            raise ValueError(
                f"the comma before {node.value} on line {start.line + 1} may separate thousands or "
                "entries. Write numbers without commas, and entries with a space between."
            )
        text = self.construct_scalar(node)
        return text if node.style else Unquoted(re.sub(r"(?i)^([-+]?)\.(inf|nan)$", r"\1\2", text))

    def refuse(self, node: Any) -> None:
        raise ValueError(f"the tag {node.tag} on line {node.start_mark.line + 1} is not allowed.")

    def flatten_mapping(self, node: Any) -> None:
        """Refuse a repeated key, which ruamel.yaml overlooks in a mapping that has a merge."""
        if not node.merge:
            unique((str(key.value), None) for key, _ in node.value)
        super().flatten_mapping(node)

    def construct_document(self, node: Any) -> Any:
        if isinstance(node, MappingNode):
            node.value = [pair for pair in node.value if not _only_holds_an_anchor(*pair)]
        return super().construct_document(node)


for _tag in ("str", "int", "float", "bool", "timestamp", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.word)
for _tag in ("binary", "set", "omap", "pairs"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.refuse)
_Constructor.add_constructor(None, _Constructor.refuse)


def _only_holds_an_anchor(key: Any, value: Any) -> bool:
    """Say whether this key is only there to be merged, as in `base: &base {...}`."""
    name = str(key.value).strip().lower().replace("-", "_").partition(".")[0]
    if name in (*FIELDS, "vary", "<<") or not (isinstance(value, MappingNode) and value.anchor):
        return False
    return bool(re.search(rf"<<.*\*{re.escape(value.anchor)}(?![\w-])", key.start_mark.buffer))


def parse_yaml(text: str) -> Any:
    """Return the document's contents. Scalars that have no quotes are `Unquoted` strings."""
    reader = YAML(typ="safe", pure=True)
    reader.Scanner, reader.Constructor = _Scanner, _Constructor
    try:
        return reader.load(text)
    except (YAMLError, AssertionError, TypeError) as error:  # ruamel.yaml raises all three
        raise ValueError(f"it can't be read: {error}") from error
