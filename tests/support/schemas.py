"""Random JSON schemas, each made together with a way to draw values that fit it."""

TEXTS = [
    *[
        "",
        "x",
        "3.10",
        "12",
        "true",
        "[1]",
        '{"a": 1}',
        " padded ",
        "\n",
        "two\nlines\n",
        "é😀",
        "'q'",
        "\\n",
    ],
    *['"', "http://h/p, {x}", "a</parameter>b", "x\n</parameter>\ny", "x</parameter>", "</arg_value> and"],
    *["</tool_call>", "<think></think>", "<|end|>", "</function>", "```", "<parameter>x</parameter>\n  <b>"],
]
KEYS = ["a", "b", "ab", "end", "start", "file-name", "two words", "NAME", "é"]
DEFINITIONS = {
    "text": {"type": "string"},
    "tree": {
        "type": "object",
        "properties": {"leaves": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}},
        "additionalProperties": False,
    },
}
_LEAVES = [
    ({"type": "string"}, TEXTS),
    ({"$ref": "#/$defs/text"}, TEXTS),
    ({"enum": ["3.9", "3.10", "true"]}, ["3.9", "3.10", "true"]),
    ({"enum": [1, 12, "auto", None, [1], {"a": True}]}, [1, 12, "auto", None, [1], {"a": True}]),
    ({"allOf": [{"type": "string", "minLength": 2}, {"maxLength": 3}]}, ["12", "é\n "]),
    ({"type": "string", "pattern": "^[0-9]+$|z"}, ["007", "a z."]),
    ({"type": "integer", "minimum": 5, "exclusiveMaximum": 120}, [5, 119]),
    ({"type": "number"}, [0, -1.5, 1e-07, 1e22]),
    ({"type": "boolean"}, [True, False]),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, [None, "12", "x"]),
    ({"oneOf": [{"type": "string"}, {"type": "integer", "minimum": 5}]}, [7, "3", "x"]),
    ({"type": ["integer", "array"], "items": {"type": "boolean"}}, [3, [], [True]]),
    ({"$ref": "#/$defs/tree"}, [{}, {"leaves": [{"leaves": []}, {}]}]),
    (
        {"type": "object", "additionalProperties": {"type": "integer"}, "maxProperties": 2},
        [{}, {"k": 1, "b": 2}],
    ),
    (
        {"type": "array", "prefixItems": [{"const": "x"}, {"type": "null"}], "items": False},
        [["x", None], ["x"]],
    ),
    ({}, ["x", 1.5, None, {"k": ["y"]}]),
]


def random_parameters(generator):
    """A tool's schema, and a function that draws arguments: in any order, after a union's `kind`."""
    (first, draw_first), (second, draw_second) = (_object(generator, 1, kind) for kind in ("one", "two"))
    shape = generator.choice(["plain", "$ref", "allOf", "oneOf"])
    if shape == "oneOf":
        schema = {"oneOf": [first, second], "$defs": DEFINITIONS}
        return schema, lambda: {"kind": None} | generator.choice([draw_first, draw_second])()
    if shape == "$ref":
        return {"$ref": "#/$defs/A", "$defs": DEFINITIONS | {"A": first}}, draw_first
    if shape == "allOf":
        first = {"allOf": [{"required": first.pop("required")}, first]}
    return first | {"$defs": DEFINITIONS}, draw_first


def _value(generator, depth):
    shape = generator.random() if depth else 1
    if shape < 0.15:
        return _object(generator, depth - 1)
    if shape < 0.3:
        items, draw = _value(generator, depth - 1)
        schema = {"type": "array", "items": items, "minItems": 1, "maxItems": 3}
        return schema, lambda: [draw() for _ in range(generator.randint(1, 3))]
    schema, values = generator.choice(_LEAVES)
    return schema, lambda: generator.choice(values)


def _object(generator, depth, kind=None):
    members = {key: _value(generator, depth) for key in generator.sample(KEYS, generator.randint(1, 4))}
    required = [key for key in members if generator.random() < 0.5]
    if kind:
        members["kind"] = {"const": kind}, lambda: kind
        required.append("kind")

    def draw():
        keys = [key for key in members if key in required or generator.random() < 0.6]
        return {key: members[key][1]() for key in generator.sample(keys, len(keys))}

    properties = {key: schema for key, (schema, _) in members.items()}
    return {"type": "object", "properties": properties, "required": required}, draw
