"""This module handles failed requests to the hub: when to ask again, and what to tell the user."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors

from pipe.errors import InputError
from pipe.formats.sources import HubRepo

TIMEOUT_SECONDS = 20
PAUSES_SECONDS = (1, 2, 4, 8, 16)  # between attempts that bring nothing, unless the hub asks for longer
MAX_PAUSE_SECONDS = 600

Answer = TypeVar("Answer")
log = logging.getLogger("pipe")


class Attempts:
    """This keeps the pauses between the attempts at one request."""

    def __init__(self) -> None:
        self._pauses = iter(PAUSES_SECONDS)

    def wait_after(self, error: Exception) -> bool:
        """Pauses before the next attempt. It returns False, at once, if there is to be no other attempt."""
        pause, asked = next(self._pauses, None), _asked_pause(error)
        if pause is None or asked > MAX_PAUSE_SECONDS or is_refusal(error) or constants.HF_HUB_OFFLINE:
            return False
        log.warning("%s; trying again in %.0f s", _what_happened(error), max(pause, asked))
        time.sleep(max(pause, asked))
        return True


def with_retries(ask: Callable[[], Answer], reachable: bool = True) -> Answer:
    """Asks until a busy hub answers. One that gives no answer is asked again only if it was `reachable`."""
    attempts = Attempts()
    while True:
        try:
            return ask()
        except Exception as error:  # the client's HTTP library, and so its errors, differ between versions
            if not (reachable or _response(error)) or not attempts.wait_after(error):
                raise


def is_refusal(error: Exception) -> bool:
    """Says whether the hub has refused, so that asking again is of no use."""
    response = _response(error)
    return response is not None and response.status_code < 500 and response.status_code not in (408, 429)


def cause(error: Exception) -> str:
    """Returns what went wrong, and what may help."""
    if constants.HF_HUB_OFFLINE:
        return "--offline or HF_HUB_OFFLINE forbids asking the hub"
    if (response := _response(error)) is None:
        return f"{_what_happened(error)}; check the network"
    advice = f"try again in {asked:,.0f} s" if (asked := _asked_pause(error)) else "try again later"
    if response.status_code == 429 and not huggingface_hub.get_token():
        advice += ", or set HF_TOKEN, which has higher limits"
    if is_refusal(error):
        advice = "check HF_TOKEN and HF_ENDPOINT"
    return f"{_what_happened(error)}; {advice}"


@contextmanager
def explained_failures(repo: HubRepo, lacking: str = "it could not be fetched") -> Iterator[None]:
    """Turns the hub's failures into errors for the user.

    `lacking` says why the hub was needed, for when it gives no answer.
    """
    try:
        yield
    except InputError:
        raise
    except errors.GatedRepoError:
        remedy = "with the account of your token" if huggingface_hub.get_token() else "and set HF_TOKEN"
        raise InputError(
            f"{repo}: this repository is gated; "
            f"accept its terms at https://huggingface.co/{repo.name} {remedy}"
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{repo.name}: has no branch, tag or commit {repo.revision!r}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{repo}: no such file or folder, and no such hub repository (a private one needs HF_TOKEN)"
        ) from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # the client's own errors have none
            place = error.filename or constants.HF_HUB_CACHE
            raise InputError(f"{place}: {error.strerror}; set HF_HUB_CACHE to another folder") from None
        raise InputError(f"{repo}: {lacking}, and {cause(error)}") from None


def _what_happened(error: Exception) -> str:
    if (response := _response(error)) is None:
        return f"the hub cannot be reached ({str(error) or type(error).__name__})"
    return f"the hub answers {response.status_code} {response.reason_phrase}".strip()


def _response(error: BaseException | None) -> Any:
    """Returns the hub's answer, which the client may have wrapped in an error about its cache."""
    if isinstance(error, errors.HfHubHTTPError):
        return error.response
    return error and _response(error.__cause__)


def _asked_pause(error: Exception) -> float:
    """Returns the seconds that the hub asks to wait.

    They come from Retry-After, as seconds or a date, or from the hub's own `RateLimit: "api";r=0;t=55`.
    """
    if (response := _response(error)) is None:
        return 0
    if re.fullmatch(r"[0-9.]{1,12}", after := response.headers.get("Retry-After", "").strip()):
        with suppress(ValueError):
            return float(after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(after).timestamp() - time.time(), 0)
    spent = re.search(r"\br=0\s*;\s*t=([0-9]{1,12})", response.headers.get("RateLimit", ""))
    return int(spent[1]) if spent else 0
