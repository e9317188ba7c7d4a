"""This joins the page's files into one document, which may run nothing but its own script."""

import base64
import hashlib
from functools import cache
from importlib import resources

from starlette.responses import HTMLResponse

_SCRIPTS = ("shared.js", "markdown.js", "conversation.js", "fields.js", "dashboard.js", "chat.js")


def page_response() -> HTMLResponse:
    return HTMLResponse(*_document())


@cache
def _document() -> tuple[str, int, dict[str, str]]:
    style, script = _read("page.css"), "\n".join(map(_read, _SCRIPTS))
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return _read("index.html").format(style=style, script=script), 200, {"Content-Security-Policy": policy}


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
