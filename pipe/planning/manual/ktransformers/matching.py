"""This gives each module its rule, as KTransformers does: the first that matches."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pipe.models.model import Model
from pipe.planning.manual.ktransformers.modules import Module, kinds_of_class, modules_of
from pipe.planning.manual.ktransformers.reading import Rule, read_rules
from pipe.planning.manual.patterns import Patterns, quoted

_BARE_DOT = re.compile(r"(?<![\\\[])\.(?![*+?{\]])")


class RuleMatch(NamedTuple):
    """A match pairs a module with the rule that applies to it, if any does."""

    module: Module
    rule: Rule | None  # its own, or that of the wrapper that loads it

    @property
    def device(self) -> str | None:
        """Returns where the rule puts the module. An operator has a default; a kept module has none."""
        if not self.rule:
            return None
        default = "cpu" if self.module.kind == "experts" else "cuda:0"
        return self.rule.devices.get("generate_device", default if self.rule.replaces else None)


class RuleMatcher:
    """This matches a file's rules against a model's modules, and collects warnings on idle rules."""

    def __init__(self, model: Model, path: Path) -> None:
        self._path, self._patterns = path, Patterns()
        self._architecture, self._modules = model.checkpoint.architecture, modules_of(model)
        rules, self.warnings, from_markdown = read_rules(path)
        self._rules = [self._with_asterisks(rule) for rule in rules] if from_markdown else rules

    def matches(self) -> list[RuleMatch]:
        fitting = {rule: self._fitting(rule) for rule in self._rules}
        matches, wrappers = [], dict[str, Rule]()
        for module in self._modules:
            rule = wrappers.get(module.name.rpartition(".")[0])
            rule = rule or next((rule for rule in self._rules if module.name in fitting[rule]), None)
            if rule and not rule.recursive:
                wrappers[module.name] = rule
            matches.append(RuleMatch(module, rule))
        winners = {match.rule for match in matches}
        for rule in self._rules:
            if rule not in winners:
                self.warnings.append(
                    f"rule {rule.number} matches nothing: {self._why_idle(rule, fitting[rule])}"
                )
        return matches

    def _fitting(self, rule: Rule) -> set[str]:
        source = f"{self._path}: rule {rule.number}, line {rule.line}"
        modules: Sequence[Module] = self._modules
        if rule.matched_class is not None:
            kinds = kinds_of_class(rule.matched_class, self._architecture)
            modules = [module for module in modules if module.kind in kinds]
        self._patterns.check(pattern := rule.pattern or "", source)
        return {module.name for module in modules if self._patterns.found(pattern, module.name, source)}

    def _with_asterisks(self, rule: Rule) -> Rule:
        """Puts back two asterisks that Markdown took for emphasis, which turns `.*x.*` into `.x.`."""
        pattern = rule.pattern or ""
        dots = [dot.end() for dot in _BARE_DOT.finditer(pattern)]
        if len(dots) < 2 or self._fitting(rule):
            return rule
        first, second = dots[-2:]
        mended = replace(rule, pattern=f"{pattern[:first]}*{pattern[first:second]}*{pattern[second:]}")
        if not self._fitting(mended):
            return rule
        self.warnings.append(
            f"repaired the rule file: rule {rule.number} matched nothing, so two asterisks that Markdown "
            f"swallows were put back: {quoted(mended.pattern or '')}"
        )
        return mended

    def _why_idle(self, rule: Rule, fitting: set[str]) -> str:
        if fitting:
            return "other rules take all that it fits"
        if rule.matched_class is not None and not kinds_of_class(rule.matched_class, self._architecture):
            return f"a {self._architecture} model has no {quoted(rule.matched_class)}"
        which = "module" if rule.matched_class is None else "module of its class"
        return f"the model has no {which}" + (f" named like {quoted(rule.pattern)}" if rule.pattern else "")
