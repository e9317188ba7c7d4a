"""This module picks a model's chat template, which is Jinja or built in."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from pipe.errors import InputError
from pipe.text.chat.builtin_templates import BUILTIN_TEMPLATES, BuiltinTemplate, usual_template
from pipe.text.chat.history import REASONING_FIELDS, reasoning_of
from pipe.text.chat.sandbox import MAX_MEMORY_BYTES, SandboxedTemplate, TemplateFault
from pipe.text.chat.template import ChatTemplate, Messages
from pipe.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pipe.formats.checkpoint import Checkpoint

_TEMPLATE_KEY = "tokenizer.chat_template"
_FALLBACK = "chatml"


class _JinjaTemplate(ChatTemplate):
    def __init__(self, tokenizer: Tokenizer, source: object, most_bytes: int) -> None:
        super().__init__(tokenizer, source if isinstance(source, str) else "")
        self._template = SandboxedTemplate(source, most_bytes) if isinstance(source, str) else None

    def close(self) -> None:
        super().close()
        if self._template is not None:
            self._template.close()

    def _render(self, messages: Messages, add_generation_prompt: bool, variables: dict[str, Any]) -> str:
        if self._template is None:
            raise InputError(f"the chat template ({_TEMPLATE_KEY}) is not text")
        # Templates are written for absent fields, where API clients send null.
        present = [{key: value for key, value in entry.items() if value is not None} for entry in messages]
        for entry in present:  # as in transformers, reasoning goes by both names that templates read
            if entry.keys() & REASONING_FIELDS:
                entry["reasoning_content"] = reasoning_of(entry)
                entry["thinking"] = entry.get("thinking") or entry["reasoning_content"]
        context = {
            "bos_token": self._spelling(self._tokenizer.bos),
            "eos_token": self._spelling(self._tokenizer.eos),
            **variables,
            "messages": present,
            "add_generation_prompt": add_generation_prompt,
        }
        try:  # transformers makes these null, and llama.cpp leaves them undefined
            return self._template.render({"tools": None, "documents": None} | context)
        except TemplateFault:
            return self._template.render(context)


class _NamedTemplate(ChatTemplate):
    def __init__(self, tokenizer: Tokenizer, template: BuiltinTemplate) -> None:
        super().__init__(tokenizer, "")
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


def load_chat_template(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    name: str | None = None,
    *,
    jinja: str | None = None,
    most_bytes: int = MAX_MEMORY_BYTES,
) -> ChatTemplate:
    """Returns the given template, the built-in one of that name, or else the file's own.

    Faults show once it is used. One in Jinja renders within `most_bytes` of memory.
    """
    if jinja is not None:
        return _JinjaTemplate(tokenizer, jinja, most_bytes)
    if name is None:
        return _own_template(checkpoint, tokenizer, most_bytes)
    if name not in BUILTIN_TEMPLATES:
        raise InputError(f"there is no chat template {name[:80]!r}; built in: {', '.join(BUILTIN_TEMPLATES)}")
    return _NamedTemplate(tokenizer, BUILTIN_TEMPLATES[name])


def _own_template(checkpoint: Checkpoint, tokenizer: Tokenizer, most_bytes: int) -> ChatTemplate:
    """Returns the file's own template.

    Some files hold only the name of a format, and some a second template for chats with tools.
    """
    source, for_tools = (checkpoint.metadata.get(_TEMPLATE_KEY + end, "") for end in ("", ".tool_use"))
    name = source.strip() if isinstance(source, str) else None
    if name == "" and for_tools:
        return _JinjaTemplate(tokenizer, for_tools, most_bytes)
    if name == "" and (usual := usual_template(tokenizer)):
        logging.getLogger("pipe").warning(
            "%s has no chat template, so chats use pipe's own for %s; --chat-template-file gives the model's",
            checkpoint.path,
            usual[0],
        )
        return _JinjaTemplate(tokenizer, usual[1], most_bytes)
    if name == "":
        logging.getLogger("pipe").warning(
            "%s has no chat template, so chats use %s; --chat-template picks one of %s.",
            checkpoint.path,
            _FALLBACK,
            ", ".join(BUILTIN_TEMPLATES),
        )
        name = _FALLBACK
    template = (
        _NamedTemplate(tokenizer, BUILTIN_TEMPLATES[name])
        if name in BUILTIN_TEMPLATES
        else _JinjaTemplate(tokenizer, source, most_bytes)
    )
    if for_tools:
        template.use_for_tools(_JinjaTemplate(tokenizer, for_tools, most_bytes))
    return template
