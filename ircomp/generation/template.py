"""A checkpoint's chat template, which runs in Jinja's sandbox with what transformers gives it."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from ircomp.errors import Error

Message = Mapping[str, str]
#: This block marks the assistant's text for training, and changes nothing.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _as_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


class ChatTemplate:
    def __init__(self, text: str, special_tokens: Mapping[str, str]) -> None:
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = _as_json
        jinja.globals.update(special_tokens, raise_exception=_refuse, strftime_now=time.strftime)
        plain = _GENERATION.sub(lambda found: found[1] + ("endif" if found[2] else "if true"), text)
        try:
            self._template = jinja.from_string(plain)
        except Exception as error:  # Jinja's own, and Python's as it compiles the result.
            raise Error(f"the chat template is damaged: {error}") from None

    def prompt(self, messages: Sequence[Message]) -> str:
        """The text after which the assistant's next message follows."""
        given = {"messages": messages, "tools": None, "documents": None}
        try:
            return str(self._template.render(given, add_generation_prompt=True))
        except Exception as error:  # A template can fail as any expression can.
            raise Error(f"the chat template failed: {error}") from None
