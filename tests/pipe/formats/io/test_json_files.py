"""JSON files as people write them."""

from pathlib import Path

import pytest

from pipe.errors import InputError
from pipe.formats.io.json_files import parse_json


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty$"),
        (" \r\n", "it is empty$"),
        ('```json\n{"a": 1}\n```\n', "Markdown fence"),
        ('Here it is:\n\n```\n{"a": 1}\n```', "Markdown fence"),
        ('# mine\n{"a": 1}', "line 1 has a comment"),
        ('{\r\n"a": "//", // why\r\n"b": 2}', "line 2 has a comment"),
        ('{"a": 1}\n\n/* end */', "line 3 has a comment"),
        ('{"a": [1,\n]}', "line 1 has a comma before a closing bracket"),
        ("{'a': 1}", "straight double"),
        ('{"a": True}', "Python's spelling"),
        ('{"a": "// not a comment" 1}', "Expecting ',' delimiter: line 1"),
    ],
)
def test_a_slip_is_named(text, cause, encoding):
    with pytest.raises(InputError, match=f"mine.json: not valid JSON: .*{cause}"):
        parse_json(Path("mine.json"), text.encode(encoding))
