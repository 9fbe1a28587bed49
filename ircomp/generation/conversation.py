"""Messages and answers, as text."""

from __future__ import annotations

from collections.abc import Iterator

from ircomp.errors import Error
from ircomp.frontends.checkpoint.tokenizer import encode
from ircomp.generation.model import Model
from ircomp.generation.streaming import pieces


class Conversation:
    """Without a template, each message and each answer continues the text so far."""

    def __init__(self, model: Model, system: str | None, is_raw: bool) -> None:
        settings = model.settings
        self._tokenizer = model.tokenizer()
        self._template = None
        if settings["template"] and not is_raw:
            from ircomp.generation.template import ChatTemplate

            self._template = ChatTemplate(settings["template"], settings["special_tokens"])
        elif system is not None:
            raise Error("a system message needs a chat template, and there is none")
        self._messages = [] if system is None else [{"role": "system", "content": system}]
        self._context = settings["context"]
        end = self._tokenizer.token_to_id(settings["special_tokens"].get("eos_token", ""))
        self.stop_tokens = {*settings["stop_tokens"], *([] if end is None else [end])}

    def prompt(self, message: str) -> list[int]:
        """Add the user's message, and give the tokens of all so far."""
        self._messages.append({"role": "user", "content": message})
        if self._template:
            text = self._template.prompt(self._messages)
        else:
            questions = self._messages[::2]
            answers = [*self._messages[1::2], {"content": ""}]
            text = "\n".join(x["content"] + y["content"] for x, y in zip(questions, answers))
        encoded = encode(self._tokenizer, text, adds_special_tokens=not self._template)
        if not len(encoded):
            raise Error("the prompt is empty")
        if len(encoded) >= self._context:
            room = f"leaves no room in the model's context of {self._context}"
            raise Error(f"the prompt has {len(encoded)} tokens, which {room}")
        return list(encoded.ids)

    def answer(self, prompt: list[int], tokens: Iterator[int]) -> Iterator[str]:
        """The text of ``tokens``. As much of it as is taken becomes the assistant's message."""
        message = {"role": "assistant", "content": ""}
        self._messages.append(message)
        for piece in pieces(self._tokenizer, tokens, [] if self._template else prompt):
            message["content"] += piece
            yield piece
