"""The many ways in which a chat request says whether, and how much, the model is to think."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from launch.frontend.options import Options
from launch.server.bodies import Strict
from launch.server.wire import Json
from pipe.text.chat.template import THINKING_SWITCHES

_WORDS = dict.fromkeys(("true", "on", "enabled"), True) | dict.fromkeys(("false", "off", "disabled"), False)

_Budget = Annotated[int, Field(ge=-1, lt=2**31)]
_Effort = Annotated[str, Field(max_length=64)]


class _Wish(Strict):
    """OpenRouter's `reasoning` and Anthropic's `thinking` in one."""

    enabled: bool | None = None
    type: Literal["enabled", "adaptive", "auto", "disabled"] | None = None
    effort: _Effort = ""
    max_tokens: _Budget = -1
    budget_tokens: _Budget = -1
    exclude: bool = False


def _as_wish(given: Any) -> Any:
    """Ollama's `think` is a switch or an effort."""
    if isinstance(given, str):
        return {"enabled": _WORDS[given.lower()]} if given.lower() in _WORDS else {"effort": given}
    return {"enabled": given} if isinstance(given, bool) else given


class ThinkingFields(Strict):
    """That part of a chat request."""

    chat_template_kwargs: Json = Field(default_factory=dict)
    enable_thinking: bool | None = None
    thinking: Annotated[_Wish | None, BeforeValidator(_as_wish)] = None
    think: Annotated[_Wish | None, BeforeValidator(_as_wish)] = None
    reasoning: Annotated[_Wish | None, BeforeValidator(_as_wish)] = None
    reasoning_effort: _Effort = ""
    include_reasoning: bool | None = None
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"] | None = None
    reasoning_budget_tokens: _Budget = -1
    reasoning_budget_message: Annotated[str, Field(max_length=4096)] | None = None

    @property
    def hides_reasoning(self) -> bool:
        return self.include_reasoning is False or any(wish.exclude for wish in self._wishes())

    def with_thinking(self, defaults: Options) -> Options:
        """Whatever the request says counts for more than any of the server's flags."""
        wishes, kwargs, message = self._wishes(), self.chat_template_kwargs, self.reasoning_budget_message
        effort = next(filter(None, [self.reasoning_effort, *(wish.effort for wish in wishes)]), None)
        in_wishes = [count for wish in wishes for count in (wish.budget_tokens, wish.max_tokens)]
        budget = next((count for count in (self.reasoning_budget_tokens, *in_wishes) if count >= 0), None)
        switches = [
            *(kwargs.get(name) for name in THINKING_SWITCHES),
            self.enable_thinking,
            *(wish.enabled if wish.type is None else wish.type != "disabled" for wish in wishes),
            effort and effort != "none",
            *(count > 0 for count in in_wishes if count >= 0),
            False if budget == 0 else self.include_reasoning,
        ]
        thinking = next((switch for switch in switches if isinstance(switch, bool)), None)
        outranked = [
            *(() if thinking is None else THINKING_SWITCHES),
            *(["reasoning_effort"] if effort else ()),
        ]
        inherited = {
            name: value for name, value in defaults.template_variables.items() if name not in outranked
        }
        if effort is None and thinking is not False:
            effort = defaults.reasoning_effort
        if budget is None:
            budget = -1 if thinking and not defaults.reasoning_budget else defaults.reasoning_budget
        return replace(
            defaults,
            thinking=defaults.thinking if thinking is None else thinking,
            reasoning_effort=None if thinking and effort == "none" else effort,
            reasoning_format=self.reasoning_format or defaults.reasoning_format,
            reasoning_budget=budget,
            reasoning_budget_message=defaults.reasoning_budget_message if message is None else message,
            template_variables=inherited | kwargs,
        )

    def _wishes(self) -> list[_Wish]:
        return [wish for wish in (self.thinking, self.think, self.reasoning) if wish]
