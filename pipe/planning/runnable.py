"""This checks whether pipe can run a model, as far as its header tells."""

from pipe.formats.checkpoint import Checkpoint
from pipe.models.registry import load_model
from pipe.text.tokenizer.tokenizer import load_tokenizer


def check_runnable(checkpoint: Checkpoint) -> None:
    """Refuses an unsupported architecture, key, tensor, tensor type or tokenizer. Reads no weights."""
    load_model(checkpoint)
    load_tokenizer(checkpoint)
