"""This reads the words of `@FILE`: flags as they are typed in a shell, on any number of lines."""

import re
import shlex

from pipe.errors import InputError
from pipe.formats.io.files import decode_text, read_small_file
from pipe.settings.parsers import file_path

MAX_BYTES = 256 << 10

_WORD = r"""(?:[^\s'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+"""
# As in a shell, only a # at the start of a word begins a comment.
_PART = re.compile(rf"\\[ \t]*(?:\n|\Z)|\s+|#[^\n]*|(?P<word>{_WORD})|(?P<stray>.)", re.DOTALL)
_LOOK_ALIKES = "\u2018\u2019\u201c\u201d\u2010\u2011\u2012\u2013\u2014\u2212"  # of quotes, and of dashes


def words_in(name: str) -> list[str]:
    content = read_small_file(file_path(name, "@"), MAX_BYTES)
    text = re.sub("\r\n?", "\n", decode_text(name, content))
    if not text.strip():  # a failed write could otherwise drop --api-key-file
        raise InputError(f"{name}: the file of flags is empty")
    words = []
    for part in _PART.finditer(text):
        word = (part["word"] or "").replace("\\\n", "")
        if part["stray"]:
            fault = "opens a quote that is never closed"
        elif "\0" in word:
            fault = "holds a NUL byte; save the file as UTF-8"
        elif re.match(rf"(-[\w-]*=?)?[{_LOOK_ALIKES}]", word):
            fault = "has a word processor's dash or quotes; type - and \" in their place"
        elif word.startswith("```"):
            fault = "is a Markdown fence; keep only what is between the fences"
        else:
            words += ["".join(shlex.split(word))] if word else []
            continue
        raise InputError(f"{name}: line {text.count(chr(10), 0, part.start()) + 1} {fault}")
    return words
