"""Words of failure that travel over a link."""

_MAX_CHARACTERS = 900


def report(text: str) -> str:
    """Fits any slot. A path may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()[:_MAX_CHARACTERS]
