"""This module writes the lexemes of the numbers and strings that fit a schema."""

import json
from collections import defaultdict
from itertools import product

from pipe.text.grammar.lark import Lark, either, expression, fault_in, searching
from pipe.text.parsing.schemas import Alternative, Schema

PLAIN_CHARACTER = r'[^"\\\x00-\x1f]'
KEY_CHARACTER = rf'(?:{PLAIN_CHARACTER}|\\["\\bfnrt])'  # one spelling each, so none hides a listed key

_ESCAPE = r"\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})"
_UNBOUNDED = {
    "string": rf'/"(?:{KEY_CHARACTER}|\\\/|{_ESCAPE})*"/',
    "integer": "/-?(?:0|[1-9][0-9]{0,399})/",
    "number": r"/-?(?:0|[1-9][0-9]{0,399})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,3})?/",
}
_EXPONENTS = range(-30, 31)

_DATE = "[0-9]{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9])|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31)"
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_HOUR_AND_MINUTE})"
_LABEL = "[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
# For strings without quotes. Those in JSON are llguidance's.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": "P(?:[0-9]+W|(?:[0-9]+[YMD]){1,3}|(?:[0-9]+[YMD]){0,3}T(?:[0-9]+[HMS]){1,3})",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "email": rf"[A-Za-z0-9_%+'-]+(?:\.[A-Za-z0-9_%+'-]+)*@{_LABEL}(?:\.{_LABEL})+",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:(?:[A-Za-z0-9._~:/?#\[\]@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*",
}


def json_scalar(lark: Lark, schema: Schema, alternative: Alternative) -> str:
    """Returns the grammar of a number or a string, as JSON. llguidance compiles those that have bounds."""

    def bounded(keywords: list[dict[str, object]]) -> str:
        options = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
        return "%json " + json.dumps({"type": alternative.type, "allOf": keywords, "x-guidance": options})

    kept: list[dict[str, object]] = []
    for part in alternative.parts:
        for name in sorted(part):
            if fault := fault_in(bounded([*kept, {name: part[name]}])):
                schema.skip(f"{name} {json.dumps(part[name])[:80]}: {fault}")
            else:
                kept.append({name: part[name]})
    if not kept:
        return lark.lexeme(_UNBOUNDED[alternative.type])
    choices = [bounded(kept)]
    if alternative.type == "number" and not alternative.all("multipleOf"):
        choices += map(lark.lexeme, _with_exponents(alternative))
    return lark.rule(choices)


def unescaped_text(lark: Lark, schema: Schema, alternative: Alternative, text: str) -> str:
    """Returns the grammar of those of the strings in `text` that fit."""
    bounds = [text]
    if alternative.least or alternative.most is not None:
        bounds.append(
            f"/(?s:.{{{alternative.least},{'' if alternative.most is None else alternative.most}}})/"
        )
    for pattern in alternative.all("pattern"):
        if fault := fault_in(searching(pattern)):
            schema.skip(f"pattern {json.dumps(pattern)[:80]}: {fault}")
        else:
            bounds.append(searching(pattern))
    for name in alternative.all("format"):
        if name in _FORMATS:
            bounds.append(expression(_FORMATS[name]))
        else:
            schema.skip(f"the format {name} is not supported in the way that this model writes its calls")
    return lark.lexeme(" & ".join(bounds))


def _with_exponents(number: Alternative) -> list[str]:
    """Returns the forms with an exponent, which llguidance's ranges lack.

    This allows 3e-4 if it fits, and 3.1e-4 if all up to 4e-4 does.
    """
    digits: dict[tuple[str, bool, tuple[int, ...]], str] = defaultdict(str)
    for sign, digit, has_fraction in product(("", "-"), range(1, 10), (False, True)):
        ends = (digit, digit + 1) if has_fraction else (digit,)
        fitting = (n for n in _EXPONENTS if all(number.accepts(float(f"{sign}{end}e{n}")) for end in ends))
        digits[sign, has_fraction, tuple(fitting)] += str(digit)
    patterns = []
    for (sign, has_fraction, exponents), first in digits.items():
        written = "|".join(f"-0?{-n}" if n < 0 else rf"\+?0?{n}" for n in exponents)
        fraction = r"\.[0-9]+" if has_fraction else r"(?:\.0+)?"
        patterns += [f"/{sign}[{first}]{fraction}[eE](?:{written})/"] if exponents else []
    return [either(patterns)] if patterns else []
