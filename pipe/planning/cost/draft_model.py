"""This checks that a draft model suits the model that it drafts for, and sizes its memory."""

from functools import cache

from pipe.backends.registry import footprint
from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.locate import open_model
from pipe.formats.preview import preview_model
from pipe.models.model import Model
from pipe.models.mtp import differing_token, is_mtp_file
from pipe.models.registry import load_model
from pipe.planning.plan import DraftPlan
from pipe.planning.runnable import check_runnable
from pipe.program.batch import Capacity, blocks_for

MOST_PADDING = 256  # sizes of one family pad the same vocabulary to different lengths
_CHUNK_TOKENS = 64  # of a prompt. Between chunks, the drafter can turn to other work
_TOKENS = "tokenizer.ggml.tokens"


class Draft:
    """This is a draft model's program. `plan` sizes it for a context and a number of threads."""

    def __init__(self, model: Model) -> None:
        self._path = str(model.checkpoint.path.absolute())
        self.program = model.record(range(model.layer_count))
        self.plan = cache(self._plan)

    def _plan(self, context: int, threads: int) -> DraftPlan:
        blocks = blocks_for(context)
        capacity = Capacity(min(_CHUNK_TOKENS, context), 1, blocks, window_blocks=blocks)
        return DraftPlan(self._path, threads, capacity, footprint("cpu", self.program, capacity))


def open_draft(name: str, target: Model, previews: bool) -> Draft | Checkpoint:
    """Opens what --draft names: a model, or the file of an MTP head."""
    try:
        file = preview_model(name) if previews else open_model(name, _check)
        if is_mtp_file(file):
            return file
        model = load_model(file)
    except InputError as error:
        hint = ". --draft names a model; --draft-max takes a number" if name.isdigit() else ""
        raise InputError(f"--draft: {error}{hint}") from None
    if mismatch := _mismatch(model, target):
        raise InputError(
            f"--draft: {model.checkpoint.path} has another vocabulary than the model: {mismatch}"
        )
    draft = Draft(model)
    if draft.program.states:
        raise InputError(
            f"--draft: {model.checkpoint.path} has recurrent layers, which a draft model may not"
        )
    return draft


def _mismatch(draft: Model, target: Model) -> str | None:
    own, theirs = (model.checkpoint.metadata.get(_TOKENS, ()) for model in (draft, target))
    # Without both lists, nothing shows that the difference is only padding.
    if abs(draft.vocab_size - target.vocab_size) > (MOST_PADDING if len(own) and len(theirs) else 0):
        return f"{draft.vocab_size:,} tokens against {target.vocab_size:,}"
    return differing_token(draft.checkpoint, target.checkpoint)


def _check(file: Checkpoint) -> None:
    if not is_mtp_file(file):
        check_runnable(file)
