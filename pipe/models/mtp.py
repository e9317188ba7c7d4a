"""An MTP (multi-token prediction) head is one more layer, which guesses the token after the next.

At each position it reads the token there, and the model's hidden state of the position before: zeros at
position 0. For a further draft, it reads the draft before and its own hidden state.
"""

import reprlib
from dataclasses import replace
from functools import reduce

from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.models.model import Model, is_mtp_block
from pipe.program.ops import Value
from pipe.program.program import Program
from pipe.program.recorder import Recorder
from pipe.program.rewrites import cut_after_state

# A head fits a model that agrees on these, where both files have them.
_SHARED_KEYS = (
    *("embedding_length", "attention.head_count", "attention.key_length", "hyper_connection.count"),
    *("expert_count", "expert_used_count", "expert_feed_forward_length"),
)


def has_mtp_head(checkpoint: Checkpoint) -> bool:
    return any(name.endswith(".nextn.eh_proj.weight") for name in checkpoint.tensors)


def is_mtp_file(checkpoint: Checkpoint) -> bool:
    """Says whether a file holds a head, and none of the layers of its model."""
    return has_mtp_head(checkpoint) and not any(name.startswith("blk.0.") for name in checkpoint.tensors)


def record_mtp(model: Model, file: Checkpoint, vocabulary: int) -> Program:
    """Returns the program of the head in `file`, which may be the model's own.

    Its body fills the head's KV cache. That takes the model's hidden states and the head's, and in each row
    one of them is zeros. Its `head` gives the logits of the first `vocabulary` tokens, then the hidden state.
    """
    head, index = _as_last_layer(model, file), model.layer_count
    name, (width, *_) = f"blk.{index}.nextn", model.widths_before(index)
    own_width = head.mtp_input(probe := Recorder(head.checkpoint, [width]), probe.inputs[0]).width
    record = Recorder(head.checkpoint, [width, own_width])
    token = record.embed("token_embd", model.vocab_size, model.width, on_demand=True)
    hidden = record.add(head.mtp_input(record, record.inputs[0]), record.inputs[1])
    hidden, x = head.mtp_layer(record, index, _combine(record, name, token, hidden, head))
    output = next(filter(record.has, (f"{name}.shared_head_head", "output")), "token_embd")
    logits = record.first_outputs(x, output, model.vocab_size, vocabulary)
    return cut_after_state(record.finish([record.join(logits, hidden)]))


def _combine(record: Recorder, name: str, token: Value, hidden: Value, head: Model) -> Value:
    """Projects the token's embedding together with each residual stream."""
    count, token = hidden.width // head.width, record.norm(token, f"{name}.enorm", head.epsilon)
    if head.header.values(f"{name}.hnorm.weight") > head.width:
        hidden = record.norm_streams(hidden, f"{name}.hnorm", head.epsilon, count)
    else:
        hidden = record.norm(hidden, f"{name}.hnorm", head.epsilon, count)
    streams = record.cut(hidden, [head.width] * count) if count > 1 else [hidden]
    return reduce(
        record.join,
        [record.linear(record.join(token, each), f"{name}.eh_proj", head.width) for each in streams],
    )


def _as_last_layer(model: Model, file: Checkpoint) -> Model:
    """Returns a model with one more layer, which is the head's. The model lends what the file lacks."""
    own = model.checkpoint
    if mismatch := _mismatch(model, file):
        raise InputError(f"{file.path} is the MTP head of another model than {own.path}: {mismatch}")
    if not model.has_mtp:
        raise InputError(
            f"{file.path}: the MTP head of the architecture {own.architecture!r} is not supported"
        )
    counts = {"block_count": model.layer_count + 1, "nextn_predict_layers": 0}
    metadata = {**own.metadata, **file.metadata} | {
        f"{own.architecture}.{key}": n for key, n in counts.items()
    }
    # A head's table is a copy of the model's, whose file alone is watched for changes while in use.
    table = {name: tensor for name, tensor in own.tensors.items() if name.startswith("token_embd.")}
    tensors = {**own.tensors, **file.tensors, **table}
    return type(model)(replace(file, metadata=metadata, tensors=tensors), model.rope)


def _mismatch(model: Model, file: Checkpoint) -> str | None:
    own = model.checkpoint
    for key in ("general.architecture", *(f"{own.architecture}.{key}" for key in _SHARED_KEYS)):
        theirs, ours = file.metadata.get(key), own.metadata.get(key)
        if isinstance(theirs, int | str) and isinstance(ours, int | str) and theirs != ours:
            return f"its {key} is {reprlib.repr(theirs)}, and the model's {reprlib.repr(ours)}"
    if not is_mtp_block(file, model.layer_count):
        return f"it does not follow the model's {model.layer_count} layers"
    table = file.tensors.get("token_embd.weight")
    size = table.shape[0] if table and table.shape else model.vocab_size
    if size != model.vocab_size:
        return f"it has {size:,} tokens, and the model {model.vocab_size:,}"
    return None if file is own else differing_token(file, own)


def differing_token(one: Checkpoint, other: Checkpoint) -> str | None:
    """Describes the first token that two files spell differently."""
    lists = (each.metadata.get("tokenizer.ggml.tokens", ()) for each in (one, other))
    for token, (ours, theirs) in enumerate(zip(*lists, strict=False)):
        if ours != theirs:
            return f"token {token} is {str(ours)[:40]!r} against {str(theirs)[:40]!r}"
    return None
