"""Tools and calls to try formats with, and the reading of answers."""

import json
import random
from itertools import pairwise

import numpy as np

from pipe.text.grammar.grammars import compile_answer
from pipe.text.grammar.matcher import GrammarCompiler
from pipe.text.parsing.answer_formats import REASONING_FORMATS, TOOL_FORMATS
from pipe.text.parsing.answer_patterns import tags_in, text_of
from pipe.text.parsing.answers import AnswerParser
from pipe.text.parsing.tools import Tool
from pipe.text.tokenizer.tokenizer import load_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "Any"},
        "unit": {"type": "string", "enum": ["C", "F"], "description": "Which"},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2, "description": "When"},
    },
    "required": ["text", "days"],
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 7}},
}
TOOLS = [Tool("weather", SCHEMA), Tool("clock", {"type": "object", "properties": {}})]
CALLS = [("weather", {"text": ' 12 "}]\\\né<b> ', "unit": "C", "days": [1, 2]}), ("clock", {})]


def as_openai(calls):
    return [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]


def parse(text, reasoning=None, form=None, everywhere=True, tools=TOOLS, **options):
    """Reasoning, content and calls, which must not depend on where the text is cut."""
    generator, results = random.Random(0), []
    places = range(1, len(text))
    cuttings = [[], places, *(sorted(generator.sample(places, len(places) // size)) for size in (2, 5))]
    for cuts in cuttings + [[place] for place in places if everywhere]:
        parser, parts = AnswerParser(reasoning, form, tools, **options), []
        for start, end in pairwise([0, *cuts, len(text)]):
            parts += parser.push(text[start:end])
        texts, calls = {"reasoning": "", "content": ""}, []
        for kind, piece in parts + parser.push("", last=True):
            if kind == "call":
                calls.append((piece, ""))
            elif kind == "arguments":
                calls[-1] = (calls[-1][0], calls[-1][1] + piece)
            else:
                texts[kind] += piece
        results.append((*texts.values(), calls))
    assert results == results[:1] * len(results)
    return results[0]


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def with_tags(make_checkpoint, spm_fields, *, as_tokens):
    """A small vocabulary that has control tokens for the formats' tags, or that spells them."""
    tags = tags_in(text_of(*TOOL_FORMATS, *REASONING_FORMATS))
    # SentencePiece would read a ▁ as a space, so those tags are always tokens.
    tags = sorted(tag for tag in tags if "=" not in tag and (as_tokens or "▁" in tag))
    tags += ["<|call|>", "<|return|>", "<|unused|>"]
    added = {"tokens": tags, "scores": [0.0] * len(tags), "token_type": [3] * len(tags)}
    fields = spm_fields | {name: spm_fields[name] + values for name, values in added.items()}
    return Grammars(load_tokenizer(make_checkpoint(**fields)))


class Grammars:
    def __init__(self, tokenizer):
        self.tokenizer, self.compiler = tokenizer, GrammarCompiler(tokenizer)

    def matcher(self, *arguments):
        return compile_answer(self.compiler.compile, *arguments)

    def allowed(self, matcher):
        return np.flatnonzero(
            np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")
        ).tolist()

    def accepts(self, matcher, text):
        matcher = matcher.copy()
        for token in self.compiler.encode(text) if isinstance(text, str) else text:
            if not matcher.mask()[token // 8] >> token % 8 & 1 and not matcher.allows([token]):
                return False
            matcher.advance(token)
        return self.tokenizer.eos in self.allowed(matcher)

    def wander(self, matcher, generator, phrases, most=400):
        """The worst of models: it writes any of the phrases or tokens that are allowed. None if endless."""
        matcher, tokens = matcher.copy(), []
        phrases = [self.compiler.encode(phrase) for phrase in phrases if phrase]
        for _ in range(most):
            if matcher.finished or (generator.random() < 0.1 and matcher.allows([self.tokenizer.eos])):
                return self.tokenizer.decode(tokens, special=True)
            tried = generator.sample(phrases, len(phrases)) if generator.random() < 0.8 else []
            step = next(filter(matcher.allows, tried), None) or [generator.choice(self.allowed(matcher))]
            if step[0] in self.tokenizer.stop_tokens:
                return self.tokenizer.decode(tokens, special=True)
            for token in step:
                matcher.advance(token)
            tokens += step
        return None
