"""From a conversation to a prompt."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pipe.errors import InputError
from pipe.text.builtin_templates import BUILTIN_TEMPLATES, BuiltinTemplate
from pipe.text.sandbox import SandboxedTemplate
from pipe.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pipe.formats.checkpoint import Checkpoint

Messages = Sequence[Mapping[str, Any]]

_TEMPLATE_KEY = "tokenizer.chat_template"
_FALLBACK = "chatml"


class ChatTemplate(ABC):
    """Made by `load_chat_template`. Threads may share one."""

    # Text that ends the assistant's turn although it is no stop token.
    stop_strings: tuple[str, ...] = ()

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def render(self, messages: Messages, *, add_generation_prompt: bool = True, **variables: Any) -> str:
        """The prompt as text. `variables`, such as `tools`, are for a file's own template."""
        if not messages:
            raise InputError("the conversation has no messages")
        for index, message in enumerate(messages):
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise InputError(f"message {index} has no role")
        return self._render(messages, add_generation_prompt, variables)

    def encode(
        self, messages: Messages, *, add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """The prompt as ids. It starts with one BOS if the template or the tokenizer asks for any."""
        text = self.render(messages, add_generation_prompt=add_generation_prompt, **variables)
        tokens = self._tokenizer.encode(text, add_bos=True, parse_special=True)
        first = 0
        while tokens[first : first + 2] == [self._tokenizer.bos] * 2:
            first += 1
        return tokens[first:]

    def close(self) -> None:  # noqa: B027
        """End the process that renders a file's template now, not when this object goes."""

    @abstractmethod
    def _render(self, messages: Messages, add_generation_prompt: bool, variables: dict[str, Any]) -> str: ...

    def _spelling(self, token: int | None) -> str:
        return "" if token is None else self._tokenizer.decode([token], special=True)


class _FileTemplate(ChatTemplate):
    def __init__(self, tokenizer: Tokenizer, source: object) -> None:
        super().__init__(tokenizer)
        self._template = SandboxedTemplate(source) if isinstance(source, str) else None

    def close(self) -> None:
        if self._template is not None:
            self._template.close()

    def _render(self, messages: Messages, add_generation_prompt: bool, variables: dict[str, Any]) -> str:
        if self._template is None:
            raise InputError(f"the chat template ({_TEMPLATE_KEY}) is not text")
        # Templates are written for absent fields, where API clients send null.
        present = [{key: value for key, value in entry.items() if value is not None} for entry in messages]
        return self._template.render(
            {
                "bos_token": self._spelling(self._tokenizer.bos),
                "eos_token": self._spelling(self._tokenizer.eos),
                "tools": None,
                "documents": None,
                **variables,
                "messages": present,
                "add_generation_prompt": add_generation_prompt,
            }
        )


class _NamedTemplate(ChatTemplate):
    def __init__(self, tokenizer: Tokenizer, template: BuiltinTemplate) -> None:
        super().__init__(tokenizer)
        self._template = template
        if all(self._spelling(token) != template.end_of_turn for token in tokenizer.stop_tokens):
            self.stop_strings = (template.end_of_turn,)

    def _render(self, messages: Messages, add_generation_prompt: bool, variables: dict[str, Any]) -> str:
        if variables.get("tools") or any(message.get("tool_calls") for message in messages):
            raise InputError("the built-in chat templates have no format for tools")
        for index, message in enumerate(messages):
            if not isinstance(message.get("content"), str):
                raise InputError(f"the content of message {index} is not text")
        turns = [(message["role"], message["content"]) for message in messages]
        return self._template.write(turns, add_generation_prompt, self._spelling(self._tokenizer.eos))


def load_chat_template(checkpoint: Checkpoint, tokenizer: Tokenizer, name: str | None = None) -> ChatTemplate:
    """The built-in template of that name, or else the file's own, whose faults show only once it is used."""
    if name is None:
        source = checkpoint.metadata.get(_TEMPLATE_KEY, "")
        if not isinstance(source, str) or source.strip():
            return _FileTemplate(tokenizer, source)
        logging.getLogger("pipe").warning(
            "%s has no chat template, so chats use %s; --chat-template picks one of %s.",
            checkpoint.path,
            _FALLBACK,
            ", ".join(BUILTIN_TEMPLATES),
        )
        name = _FALLBACK
    if name not in BUILTIN_TEMPLATES:
        raise InputError(f"there is no chat template {name[:80]!r}; built in: {', '.join(BUILTIN_TEMPLATES)}")
    return _NamedTemplate(tokenizer, BUILTIN_TEMPLATES[name])
