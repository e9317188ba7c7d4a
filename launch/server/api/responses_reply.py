"""This writes the replies of OpenAI's Responses API, whole or as events."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from launch.server.api.blocks import Block, BlockReply
from launch.server.api.choices import Choice
from launch.server.api.responses_body import CUSTOM_ARGUMENT, ResponsesBody
from launch.server.api.translation import arguments_so_far, encode_reasoning
from launch.server.errors import describe
from launch.server.service import Service
from launch.server.wire import Json

# A response repeats these fields of its request.
_ECHOED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
_TEXTS = {"reasoning": "reasoning_text", "content": "output_text"}


class ResponsesReply(BlockReply):
    """This is the reply of /v1/responses."""

    _body: ResponsesBody

    def __init__(self, service: Service, body: ResponsesBody, choices: Sequence[Choice]) -> None:
        super().__init__(service, body, choices)
        self._name, self._numbers = secrets.token_hex(16), itertools.count()
        sampling = self._generation.request.sampling
        self._response: Json = {
            "id": f"resp_{self._name}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{
                name: usual if body.given.get(name) is None else body.given[name]
                for name, usual in _ECHOED.items()
            },
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "truncation": "disabled",
            "store": body.given.get("store") is not False,
        }

    def opening(self) -> str:
        return self._say("created", self._response) + self.ping()

    def ping(self) -> str:
        """Repeats an event during a long prompt, since Codex counts a comment as silence."""
        return super().ping() if self._blocks else self._say("in_progress", self._response)

    def progress(self, choice: Choice, progress: Json) -> str:
        return self._say("in_progress", self._response, **progress)

    def closing(self) -> str:
        response = self._result()
        return self._say(response["status"], response)

    def failure(self, error: Exception) -> str:
        cause = {"code": "server_error", "message": describe(error)[1]["error"]["message"]}
        told = "".join(self._written([{"type": "error", "param": None} | cause]))
        return told + self._say("failed", self._response | {"status": "failed", "error": cause})

    def _say(self, what: str, response: Json, **more: Any) -> str:
        return "".join(self._written([{"type": f"response.{what}", "response": response, **more}]))

    def _written(self, events: Iterable[Json]) -> Iterator[str]:
        return super()._written(each | {"sequence_number": next(self._numbers)} for each in events)

    def _result(self) -> Json:
        generation = self._generation
        prompt, new = len(generation.prompt), len(generation.tokens)
        response = self._response | {
            "status": "incomplete" if self._is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut else None,
            "completed_at": None if self._is_cut else int(time.time()),
            "output": [self._item(block) for block in self._blocks],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": new,
                "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
                "total_tokens": prompt + new,
            },
        }
        return response | {"store": self._body.keep(response)}

    @property
    def _is_cut(self) -> bool:
        return self._generation.finish_reason in ("length", "cancelled")

    def _begun(self, block: Block) -> Iterable[Json]:
        item = self._item(block) | {"status": "in_progress"}
        yield _about(block, "output_item.added", item=item | {"content": []} if "content" in item else item)
        if block.kind != "call":
            yield self._about_part(block, "content_part.added", part=item["content"][0])

    def _extended(self, block: Block, piece: str) -> Iterable[Json]:
        if block.kind != "call":
            yield self._about_part(block, f"{_TEXTS[block.kind]}.delta", delta=piece)
        elif not self._body.tool(block.name).is_custom:
            yield _about(block, "function_call_arguments.delta", item_id=self._id(block), delta=piece)

    def _ended(self, block: Block) -> Iterable[Json]:
        item, named = self._item(block), {"item_id": self._id(block)}
        if block.kind != "call":
            yield self._about_part(block, f"{_TEXTS[block.kind]}.done", text=block.text)
            yield self._about_part(block, "content_part.done", part=item["content"][0])
        elif "input" in item:  # which could not be taken out of the arguments before they were whole
            yield _about(block, "custom_tool_call_input.delta", **named, delta=item["input"])
            yield _about(block, "custom_tool_call_input.done", **named, input=item["input"])
        else:
            yield _about(
                block, "function_call_arguments.done", **named, name=item["name"], arguments=block.text
            )
        yield _about(block, "output_item.done", item=item)

    def _about_part(self, block: Block, what: str, **content: Any) -> Json:
        scores: Json = {"logprobs": []} if what.startswith("output_text") else {}
        return _about(block, what, item_id=self._id(block), content_index=0, **content, **scores)

    def _id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "content": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._name}_{block.index}"

    def _item(self, block: Block) -> Json:
        is_whole = not (self._is_cut and self._choices[0].finished and block is self._blocks[-1])
        item, text = {"id": self._id(block), "status": "completed" if is_whole else "incomplete"}, block.text
        if block.kind == "reasoning":
            thought = {"type": "reasoning_text", "text": text}
            if text and "reasoning.encrypted_content" in (self._body.given.get("include") or ()):
                item["encrypted_content"] = encode_reasoning(text)
            return {"type": "reasoning", **item, "summary": [], "content": [thought]}
        if block.kind == "content":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return {"type": "message", **item, "role": "assistant", "content": [part]}
        tool = self._body.tool(block.name)
        item |= {"call_id": f"call_{block.id}", "name": tool.name}
        item |= {"namespace": tool.namespace} if tool.namespace else {}
        if not tool.is_custom:
            return {"type": "function_call", **item, "arguments": text}
        written = arguments_so_far(text).get(CUSTOM_ARGUMENT)
        return {"type": "custom_tool_call", **item, "input": written if isinstance(written, str) else text}


def _about(block: Block, what: str, **content: Any) -> Json:
    return {"type": f"response.{what}", "output_index": block.index, **content}
