"""This is pipe's interface for Python programs. See docs/python.md."""

import atexit
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from launch.frontend.generation import BlockingGeneration, FinishReason
from launch.frontend.options import GenerationOptions
from launch.frontend.planning import ModelName
from launch.frontend.processor import Processor
from launch.frontend.startup import run_plan
from pipe.planning.plan import Plan
from pipe.settings import Settings
from pipe.settings.manual import Manual as Manual
from pipe.text.chat.template import Messages


class Answer:
    """An answer yields its text as it comes, when iterated over. Its properties wait for the end."""

    def __init__(self, generation: BlockingGeneration) -> None:
        self._generation = generation

    def __iter__(self) -> Iterator[str]:
        return (text for kind, text in self._generation if kind == "content")

    @property
    def text(self) -> str:
        return self._generation.wait().text

    @property
    def reasoning(self) -> str:
        return self._generation.wait().reasoning

    @property
    def tokens(self) -> list[int]:
        return [token.id for token in self._generation.wait().tokens]

    @property
    def logprobs(self) -> list[float]:
        """Returns each token's log-probability, before any sampling transform."""
        return [token.logprob for token in self._generation.wait().tokens if token.logprob is not None]

    @property
    def finish_reason(self) -> FinishReason:
        reason = self._generation.wait().finish_reason
        assert reason
        return reason

    def cancel(self) -> None:
        """Stops generating, and keeps what there is."""
        self._generation.cancel()


class Pipeline:
    """A pipeline is a running model, made by `start`. Threads may share one."""

    def __init__(self, model: Processor) -> None:
        self._model = model
        self._running = ExitStack()
        self._coordinator = self._running.enter_context(run_plan(model.plan, model.checkpoint))
        self._running.callback(model.close)
        atexit.register(self.close)

    @property
    def plan(self) -> Plan:
        return self._model.plan

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        **sampling: float | None,
    ) -> Answer:
        """Continues a text, or a list of token ids."""
        prepared = self._model.completion(
            _well_formed(prompt), _options(max_tokens, stop, ignore_eos, sampling)
        )
        return Answer(BlockingGeneration(self._coordinator, prepared))

    def chat(
        self,
        messages: Messages,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
        continue_final_message: bool = True,
        **sampling: float | None,
    ) -> Answer:
        """Answers a list of {"role": ..., "content": ...} messages, or continues the assistant's last one."""
        options = replace(
            _options(max_tokens, stop, ignore_eos, sampling),
            thinking=thinking,
            reasoning_effort=reasoning_effort,
            prefill_assistant=continue_final_message,
        )
        prepared = self._model.chat(_well_formed(messages), options)
        return Answer(BlockingGeneration(self._coordinator, prepared))

    def close(self) -> None:
        """Ends all stages. Answers still under way raise PipelineError."""
        atexit.unregister(self.close)
        self._running.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def start(model: ModelName = None, *, chat_template: str | None = None, **settings: Any) -> Pipeline:
    """Loads a model, and returns once it can answer. `pipe.settings.Settings` declares the settings."""
    return Pipeline(Processor(model, Settings.from_keywords(**settings), chat_template))


def _options(
    max_tokens: int | None, stop: str | Sequence[str], ignore_eos: bool, sampling: dict[str, float | None]
) -> GenerationOptions:
    given = {name: value for name, value in sampling.items() if value is not None}
    return GenerationOptions(
        max_tokens=max_tokens, stop=_well_formed(stop), ignore_eos=ignore_eos, logprobs=True, sampling=given
    )


def _well_formed(value: Any, depth: int = 64) -> Any:
    """Returns a copy in which half a surrogate pair is U+FFFD. What lies deeper is refused later."""
    if isinstance(value, str):
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    if depth and isinstance(value, Mapping):
        return {_well_formed(key, 0): _well_formed(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple):
        return [_well_formed(item, depth - 1) for item in value]
    return value
