import ast
import json
import random
import re
from functools import cache

import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

from pipe.errors import InputError
from pipe.text.grammar.gbnf import lark_from_gbnf
from pipe.text.grammar.matcher import GrammarCompiler
from pipe.text.tokenizer.tokenizer import load_tokenizer

FIRST_BYTE, END, THINK, THOUGHT = 40, 39, 38, 37
NORMAL, CONTROL, USER_DEFINED = 1, 3, 4
PROSE = "The quick brown fox, as a rule, jumps over a lazy dog and then rests. "
NESTED = '\nnested ::= "{" nested "}" | "#"'  # makes a grammar that uses it irregular


class Checker:
    def __init__(self, tokenizer):
        self.tokenizer, self.compiler = tokenizer, GrammarCompiler(tokenizer)

    def compile(self, gbnf):
        return self.compiler.compile(lark_from_gbnf(gbnf, self.tokenizer))

    def accepts(self, matcher, *parts):
        """Whether the masks let a model write these texts and token ids, and then end."""
        matcher = matcher.copy()
        for part in parts:
            for token in [part] if isinstance(part, int) else self.tokenizer.encode(part):
                if not allows(matcher, token):
                    return False
                matcher.advance(token)
        return allows(matcher, self.tokenizer.eos)

    def check(self, gbnf, good, bad=()):
        matcher = self.compile(gbnf)
        assert [text for text in good if not self.accepts(matcher, text)] == []
        assert [text for text in bad if self.accepts(matcher, text)] == []


def allows(matcher, token):
    return bool(matcher.mask()[token // 8] >> token % 8 & 1)


@pytest.fixture(scope="module")
def make_checker(make_checkpoint):
    """A vocabulary of control tokens and bytes. `pieces` turns some of the former into text."""
    letters = bytes_to_unicode()

    @cache
    def make(pieces=()):
        tokens = [f"<|{token}|>" for token in range(FIRST_BYTE)] + [letters[byte] for byte in range(256)]
        kinds = [CONTROL] * FIRST_BYTE + [NORMAL] * 256
        for token, piece in [(THINK, b"<think>"), (THOUGHT, b"</think>"), *pieces]:
            if len(piece) == 1:  # a vocabulary lists each text once
                tokens[FIRST_BYTE + piece[0]], kinds[FIRST_BYTE + piece[0]] = f"<|moved {token}|>", CONTROL
            tokens[token] = "".join(letters[byte] for byte in piece)
            kinds[token] = USER_DEFINED if token in (THINK, THOUGHT) else NORMAL
        fields = {"tokens": [*tokens, "@@"], "token_type": [*kinds, NORMAL], "merges": ["@ @"]}
        return Checker(load_tokenizer(make_checkpoint(model="gpt2", pre="gpt-2", eos_token_id=END, **fields)))

    return make


@pytest.fixture(scope="module")
def small(make_checker):
    return make_checker()


CPP_WORD = re.compile(r'//.*|R"""\((?s:(.*?))\)"""|("(?:\\.|[^"\\])*")|(\w+|\S)')


def cpp_calls(source, function):
    """The arguments of each call as Python: a C++ string is a list of bytes and `token(...)` tuples."""
    for call in re.finditer(rf"^ +{function}\(", source, re.MULTILINE):
        python, depth = "", 0
        for word in CPP_WORD.finditer(source, call.end() - 1):
            raw, quoted, other = word.groups()
            if raw is not None:
                python += f"[{raw.encode()!r}],"
            elif quoted:
                python += f"[{quoted.encode().decode('unicode_escape')[1:-1].encode('latin-1')!r}],"
            elif other:
                python += {"{": "[", "}": "]", "token": "[", "(": "(", ")": ",)]"}.get(other, other)
                depth += {"(": 1, ")": -1}.get(other, 0)
            if not depth:
                break
        python = re.sub(r",+(?=[+,])", "", python).replace("]+[", ",")
        yield ast.literal_eval("[" + python)[0]


def test_the_cases_of_llama_cpp(llama_cpp_source, make_checker):
    source = (llama_cpp_source / "tests/test-grammar-integration.cpp").read_text()
    checked, refused, differing = 0, [], []
    for [name], [gbnf], good, bad in cpp_calls(source, "test_grammar"):
        try:
            make_checker().compile(gbnf.decode())
        except InputError as error:
            assert "where text may come instead" in str(error)
            refused.append(gbnf.split(b"::=")[1].strip())
            continue
        for case in good + bad:
            parts = [part.decode() if isinstance(part, bytes) else part[0] for part in case]
            pieces = {part[0]: part[1][0] for part in case if isinstance(part, tuple) and len(part) > 1}
            if b"opaque to char" in name:  # there, an unnamed token is matched by its text
                pieces[12] = b"<[12]>"
            checker = make_checker(tuple(pieces.items()))
            checked += 1
            if checker.accepts(checker.compile(gbnf.decode()), *parts) != (case in good):
                differing.append(case)
    assert checked > 200
    # llguidance cannot read one token both by its id and as text, nor check the UTF-8 of one taken by id.
    assert refused == [b'"a" (!<[7]> | "bx")', b"[^x]* !<[11,20-29]>"]
    assert differing == [[(10,), (20, [b"\xf0"]), (11,)]]


def test_the_grammars_that_llama_cpp_refuses(llama_cpp_source, small):
    source = (llama_cpp_source / "tests/test-grammar-integration.cpp").read_text()
    grammars = re.findall(r'std::string \w+_str =\s*R"""\((.*?)\)""";', source, re.DOTALL)
    grammars.remove('\n        root ::= "foobar"\n    ')  # refused only under another root's name
    assert len(grammars) == 7
    for gbnf in grammars:
        with pytest.raises(InputError, match=r"no rule named root|is not defined|left recursion"):
            small.compile(gbnf)


SAMPLES = {
    "arithmetic": (["1 +1 = 2\n", "a1*(b+2)=c\n\nx= 3 \n"], ["1+1=2", "1+=2\n"]),
    "c": (["", "int f(int x){interest = x+1;/* a*b */return f(x, 2);// é\n}"], ["int f(){x=1}"]),
    "chess": (["1. e4 e5\n2. Nf3 O-O-O+\n"], ["1. e4 e5\n", "1. e4 e9\n"]),
    "english": (["Hello, [w]orld\\!"], ["two  spaces", "é"]),
    "japanese": (["こんにちは、 世界"], ["hello"]),
    "json": (['{"a": [1.5e3, "é\\u00e9", {"b": null}]}\n', "{}"], ['{"a": 01}', "[]", '{"a": "\n"}']),
    "json_arr": (['[\n{"a": 1},\n"b"]'], ["[1]"]),
    "list": (["- a\n- b c\n"], ["- a", "- a\u2028b\n"]),
}


def test_the_grammars_of_llama_cpp(llama_cpp_source, small):
    files = sorted((llama_cpp_source / "grammars").glob("*.gbnf"))
    assert [file.stem for file in files] == list(SAMPLES)
    for file in files:
        small.check(file.read_text(), *SAMPLES[file.stem])


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
        ('root ::= word "s" nested\nword ::= [a-z]+' + NESTED, ["cats#", "ss{#}"], ["cat#"]),
        ('root ::= [é]+ ("è" | nested)' + NESTED, ["éè"], ["è"]),  # both start with the same byte
        ("root ::= . .", ["\n\r", "😀é"], ["a", "a\0"]),
        (r'root ::= "\x41\u00e9\U0001F600\t\r\n\\\"\[\]\-/"', ['Aé😀\t\r\n\\"[]-/'], [""]),
        (r"root ::= [-a\]^\x41-\x43&&~~/[-]+", ["-a]^ABC&~/["], ["D", "b", "\\"]),
        (r"root ::= [^\x00-\uFFFF] [] [\U00010000-\UFFFFFFFF] [z-ab]", ["😀😀b"], ["é😀b", "😀😀z"]),
        ('root ::= 1 Root start -\n1 ::= "a"\nRoot ::= "b"\nstart ::= "c"\n- ::= "d"', ["abcd"], ["c"]),
        ('\ufeff# a\r\nroot ::= # b\r\n "#" | # c\r\n ( "b"\r\n "c" )\rx ::= ""\r\n', ["#", "bc"], ["b"]),
        ('root ::= | "a" | | ("b" |) "c"', ["", "a", "bc", "c"], ["b"]),
        ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
        ('root ::= "ab" { 1 , 2 } "c"{0} "d"{2}{2,}', ["abdddd", "ababdddddd"], ["abcdddd", "abddddd"]),
        ('root ::= "a"{1,2001}', ["a" * 2002], [""]),
        ('root ::= ""', [""], ["a"]),
        ('root ::= "a" | [z-a] | <[99999]> | "b" <|39|>', ["a"], ["", "b"]),
    ],
)
def test_syntax_and_meaning(small, gbnf, good, bad):
    small.check(gbnf, good, bad)


def test_a_rule_with_no_end_is_followed_for_ever(small):
    matcher = small.compile('root ::= "a" root')
    for _ in range(3):
        assert int.from_bytes(matcher.mask(), "little") == 1 << FIRST_BYTE + ord("a")
        matcher.advance(FIRST_BYTE + ord("a"))


def test_tokens(small):
    matcher = small.compile('root ::= <think> !</think>* </think> [a-z]+ "s" <|5|>?')
    assert small.accepts(matcher, THINK, "a b", 7, THOUGHT, "cats", 5)
    assert not small.accepts(matcher, THINK, THOUGHT, THOUGHT, "cats")
    assert not small.accepts(matcher, THINK, "never ends")
    overlapping = small.compile('root ::= <[1-5]> "a" | <[3-9]> "b"')
    taken = [(n, text) for n in (2, 4, 6) for text in "ab" if small.accepts(overlapping, n, text)]
    assert taken == [(2, "a"), (4, "a"), (4, "b"), (6, "b")]
    before_text = small.compile('root ::= !<[5]>* "done"')
    assert small.accepts(before_text, "a", 6, "done")
    assert not small.accepts(before_text, "a", 5, "done")


def chain(length, link):
    rules = [f"r{n} ::= {link.format(f'r{n + 1}')}" for n in range(length)]
    return "\n".join(["root ::= r0", *rules, f'r{length} ::= "a"'])


FAULTS = {
    "no rule named root": "# nothing",
    "line 2 .* the rule b is not defined": "root ::= a\r\na ::= b",
    "line 2 .* the rule a can start with itself": 'root ::= a\na ::= "x"? a "y" | "z"',
    "line 1 .* expected ::=, but found '= \\('": "root = (",
    "line 1 .* but found '%b": 'root ::= a_b %b\na_b ::= "a"',
    "line 2 .* expected a rule name": 'root ::= "a"\n| "b"',
    "line 1 .* but found '\\*'": "root ::= *",
    "line 2 .* or \\), but found the end": 'root ::= ("a"\n',
    'line 1 .* this " is never closed': 'root ::= "a\n\n',
    r"the escape \\d is unknown": r"root ::= [\d]",
    r"the escape \\u lacks": r'root ::= "\u12"',
    "3,2} are in the wrong order": 'root ::= "a"{3,2}',
    "above the limit of 2,000": 'root ::= "a"{2001}',
    "expected }": 'root ::= "a"{' + "9" * 5000 + "}",
    "'<none>' is not a single token": "root ::= <none>",
    "no answer can match": 'root ::= "a" <|39|>',
    "limit of 32,768 characters": "#" * 70_000,
    "nested deeper than the limit of 256": "root ::= " + "(" * 300,
    "more rules than the limit of 1,024": chain(1100, '"a" {}'),
    "chain longer than the limit of 256": chain(1000, "{}"),
    "repetitions than the limit of 4,096": "root ::= " + '"a"?' * 5000,
    "nest deeper than the limit of 1,024": 'root ::= "a"' + "?" * 1100,
    "has more rules, groups": 'root ::= "a"' + "{0,2000}" * 900,
    "ranges of tokens than the limit of 256": "root ::= " + "|".join(f"<[{n}]>" for n in range(297)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_faults_are_named(small, cause):
    with pytest.raises(InputError, match=cause):
        small.compile(FAULTS[cause])


def test_deep_and_wide_grammars_within_the_limits(small):
    small.check(chain(100, "{}"), ["a"], ["aa"])
    small.check(chain(300, '"(" {} ")"'), ["(" * 300 + "a" + ")" * 300], ["(a)"])
    small.check(chain(60, '"b" | "(" {0} {0}'), ["(b(bb"], ["(b"])  # 2**60 nodes, if written out
    small.check("root ::= " + '("a" ' * 256 + ")?" * 256, ["", "a" * 256], ["a" * 257])


@pytest.mark.parametrize(
    "gbnf",
    [
        "root ::= [^#] root | nested",
        'root ::= [^#e] root | "e" other | nested\nother ::= [^#x] root',
        'root ::= ([^{}#]+ | "{" root "}")* "#"',
        'root ::= (words "."?)+ words nested\nwords ::= [^{}#]+',
    ],
)
def test_the_parsers_rows_do_not_grow(small, gbnf):
    """A row holds fewer items than this text has characters."""
    matcher = small.compile(gbnf + NESTED)
    for token in small.tokenizer.encode(PROSE) * 200:
        matcher.advance(token)
    assert small.accepts(matcher, "#")


@pytest.mark.parametrize("hub_model", ["smollm"], indirect=True)
def test_masks_stay_within_their_limits_in_a_real_vocabulary(hub_model, llama_cpp_source):
    checker = Checker(hub_model[1])
    grammars = {name: (llama_cpp_source / f"grammars/{name}.gbnf").read_text() for name in SAMPLES}
    checker.check(grammars["json"], [json.dumps({f"key {n}": [PROSE, n] for n in range(3)}, indent=1)])
    checker.check(grammars["c"], ["int f(){" + f"total = f(x, 2)*3;// {PROSE}\n" + "}"])
    checker.check(grammars["arithmetic"], ["1 +1 = 2\n" * 2])
    checker.check('root ::= ([^\\n]{1,200} "\\n"){1,100}', ["A line.\n" * 2])


def test_strings_stay_whole_lexemes(small, llama_cpp_source):
    """A mask costs ten times as much where the parser sees each character."""
    any_json, c = ((llama_cpp_source / f"grammars/{name}.gbnf").read_text() for name in ("json", "c"))
    members = ' "," ws '.join(rf'"\"key{n}\"" ws ":" ws {("string", "value")[n % 2]}' for n in range(20))
    for gbnf in (any_json, c, f'{any_json}\nroot ::= "{{" ws {members} "}}"'):
        lark = lark_from_gbnf(gbnf, small.tokenizer)
        with_any_character = [line for line in lark.splitlines() if "10ffff" in line]
        assert with_any_character and all(line.startswith("R") for line in with_any_character)


LETTERS = "abé"
COUNTS = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{0,2}": (0, 2), "{2,}": (2, 9)}
LONGEST = 4


def joined(firsts, seconds):
    return {first + second for first in firsts for second in seconds if len(first + second) <= LONGEST}


def random_expression(generator, depth):
    """Its GBNF, and a function from the rules' short texts to its own."""
    kind = generator.choice(["text", "class", "rule"] + ["sequence", "sequence", "choice", "repeat"] * depth)
    if kind == "text":
        text = "".join(generator.choices(LETTERS, k=generator.randint(1, 2)))
        return f'"{text}"', lambda rules: {text}
    if kind == "class":
        some, negation = generator.sample(LETTERS, generator.randint(1, 2)), generator.choice(["", "^"])
        return (
            f"[{negation}{''.join(some)}]",
            lambda rules: set(LETTERS) - set(some) if negation else set(some),
        )
    if kind == "rule":
        name = generator.choice(["root", "x", "y"])
        return name, lambda rules: rules[name]
    (left, lefts), (right, rights) = (random_expression(generator, depth - 1) for _ in range(2))
    if kind == "sequence":
        return f"{left} {right}", lambda rules: joined(lefts(rules), rights(rules))
    if kind == "choice":
        return f"({left} | {right})", lambda rules: lefts(rules) | rights(rules)
    operator = generator.choice(list(COUNTS))

    def repeated(rules):
        (low, high), once, texts, found = COUNTS[operator], lefts(rules), {""}, set()
        for count in range(min(high, LONGEST) + 1):
            found |= texts if count >= low else set()
            texts = joined(texts, once)
        return found

    return f"({left}){operator}", repeated


def random_grammar(generator):
    """Its GBNF, and all its short texts: the least sets that satisfy the rules."""
    rules = {name: random_expression(generator, 3) for name in ("root", "x", "y")}
    texts, previous = dict.fromkeys(rules, frozenset()), None
    while texts != previous:
        texts, previous = {name: meaning(texts) for name, (_, meaning) in rules.items()}, texts
    return "\n".join(f"{name} ::= {gbnf}" for name, (gbnf, _) in rules.items()), texts["root"]


def short_texts(small, matcher, text=""):
    if allows(matcher, END):
        yield text
    for letter in LETTERS * (len(text) < LONGEST):
        following = matcher.copy()
        for byte in letter.encode():
            if not allows(following, FIRST_BYTE + byte):
                break
            following.advance(FIRST_BYTE + byte)
        else:
            yield from short_texts(small, following, text + letter)


def test_random_grammars_against_their_definition(small):
    generator, checked = random.Random(0), 0
    while checked < 60:
        gbnf, expected = random_grammar(generator)
        try:
            matcher = small.compile(gbnf)
        except InputError as error:
            assert "left recursion" in str(error), gbnf
            continue
        assert set(short_texts(small, matcher)) == expected, gbnf
        checked += bool(expected)
