"""Text to tokens and back, and chat templates."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from purejaxppo.language.data import Messages, Text
from purejaxppo.language.models.files import TOKENIZER_FILES, parse_object
from purejaxppo.util.errors import summarize
from purejaxppo.util.extras import from_extra


class Tokenizer:
    """A model's tokenizer. Two with the same files are equal, so `jit` compiles once for both."""

    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        self.files = {
            x: (folder / x).read_bytes() for x in TOKENIZER_FILES if (folder / x).exists()
        }
        self._settings = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        self._backend = self._build(folder)
        self._backend.no_padding()
        self._backend.no_truncation()
        self.vocab_size = max(self._backend.get_vocab().values()) + 1

        # The first ends a demonstration, and any of them ends a response.
        ends = [self._backend.token_to_id(self._special_tokens.get("eos_token", ""))]
        for settings in (config, self._json("generation_config.json")):
            given = settings.get("eos_token_id")
            ends += given if isinstance(given, list) else [given]
        self.eos_ids = tuple(dict.fromkeys(x for x in ends if isinstance(x, int)))
        contents = b"".join([*self.files.values(), repr(self.eos_ids).encode()])
        self.digest = hashlib.sha256(contents).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def encode(self, text: Text, for_reply: bool = False) -> list[int]:
        """Tokenize a string as it is, or messages through the chat template.

        With `for_reply`, the template also opens the assistant's next turn.
        """
        if isinstance(text, str):
            return list(self._backend.encode(text).ids)
        # The template writes any special tokens itself.
        rendered = self._render(text, for_reply)
        return list(self._backend.encode(rendered, add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int], after: Sequence[int] = ()) -> str:
        """Return the text that `tokens` add to `after`, without special tokens.

        Some tokenizers drop the space at the start of a text, so a response can't be decoded alone.
        """
        start, whole = self._backend.decode(list(after)), self._backend.decode([*after, *tokens])
        return str(whole[len(start) :] if whole.startswith(start) else self._backend.decode(tokens))

    def _json(self, name: str) -> dict[str, Any]:
        return parse_object(self.files.get(name, b"{}"), name)

    def _build(self, folder: Path) -> Any:
        tokenizers = from_extra("tokenizers", "language")
        if not self.files.keys() & {"tokenizer.json", "vocab.txt"}:
            raise ValueError(
                "it has no tokenizer.json. Write one with transformers: "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
            )
        try:
            if "tokenizer.json" in self.files:
                return tokenizers.Tokenizer.from_buffer(self.files["tokenizer.json"])
            if "added_tokens.json" in self.files:
                raise ValueError("added_tokens.json needs a tokenizer.json beside it")
            return tokenizers.BertWordPieceTokenizer(
                str(folder / "vocab.txt"),
                lowercase=self._settings.get("do_lower_case", True),
                strip_accents=self._settings.get("strip_accents"),
                handle_chinese_chars=self._settings.get("tokenize_chinese_chars", True),
            )
        except Exception as error:  # the library raises no narrower type
            raise ValueError(f"its tokenizer can't be read: {summarize(error)}") from error

    @cached_property
    def _special_tokens(self) -> dict[str, str]:
        named = {name: x for name, x in self._settings.items() if name.endswith("_token")}
        texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in named.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    @cached_property
    def _template(self) -> Any:
        in_file = self.files.get("chat_template.jinja", b"").decode()
        source = in_file or self._settings.get("chat_template")
        if not isinstance(source, str):
            raise ValueError("this model has no chat template, so give it strings, not messages.")
        # A template comes with the model, so it runs in Jinja's sandbox.
        environment = from_extra("jinja2.sandbox", "language").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **how: json.dumps(x, ensure_ascii=False, **how)
        # Transformers' own tags only mark the assistant's text, which we find without them.
        source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source)
        source = re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source)
        # There is no `strftime_now`, as today's date would change the prompts of a resumed run.
        return environment.from_string(source, {"raise_exception": _refuse} | self._special_tokens)

    def _render(self, messages: Messages, for_reply: bool) -> str:
        try:
            return str(self._template.render(messages=messages, add_generation_prompt=for_reply))
        except ValueError:
            raise
        except Exception as error:
            raise ValueError(f"the model's chat template failed: {summarize(error)}") from error


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"the model's chat template refuses it: {message}")
