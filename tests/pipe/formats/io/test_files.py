"""Every text format reads the same however the file was saved, and names the line of a bad byte."""

import pytest

from launch.cli.input import read_prompt
from pipe.errors import InputError
from pipe.formats.conversion.defaults import chat_templates
from pipe.formats.io.json_files import read_json
from pipe.planning.manual.ktransformers.reading import read_text

TEXT = '{\n"a": "café 🙂"}'
READERS = {
    "prompt": (lambda path: read_prompt(str(path)), TEXT),
    "rules": (read_text, TEXT),
    "json": (read_json, {"a": "café 🙂"}),
    "template": (lambda path: chat_templates(path.parent), {"tokenizer.chat_template": TEXT}),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat_template.jinja"


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_is_honoured_and_dropped(path, kind, encoding):
    read, expected = READERS[kind]
    path.write_bytes(f"\ufeff{TEXT}".encode(encoding))
    assert read(path) == expected


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.encode("cp1252", "replace"), "UTF-8 (byte 0xE9)"),
        (b"\xef\xbb\xbf" + TEXT.encode("cp1252", "replace"), "UTF-8 (byte 0xE9)"),
        (f"\ufeff{TEXT}".encode("utf-16-le")[:-1], "UTF-16 (byte 0x7D)"),
    ],
    ids=["windows-1252", "marked", "cut"],
)
def test_a_bad_byte_is_named_by_file_and_line(path, kind, content, cause):
    path.write_bytes(content)
    with pytest.raises(InputError) as refusal:
        READERS[kind][0](path)
    assert str(refusal.value) == f"{path}: line 2 is not {cause}; save it as UTF-8"
