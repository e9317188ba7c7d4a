"""Where a model runs, and in how much memory."""

from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Callable

from launch.flags.manual import add_manual


def add_placement(parser: ArgumentParser, parallel: int | None = None) -> None:
    add = parser.add_argument_group("placement").add_argument
    add(
        "-dev",
        "--devices",
        "--device",
        default="auto",
        metavar="LIST",
        help="one stage for each entry, as in cuda:0,cuda:1",
    )
    add("--plan", metavar="FILE", help="follow a plan that `pipe plan --save` wrote")
    add("-t", "--threads", type=int, metavar="N", help="threads for each CPU stage, and for the expert pool")
    add("-c", "--ctx-size", type=int, metavar="N", help="KV tokens, for all sequences; 0: the trained length")
    add("-np", "--parallel", type=int, default=parallel, metavar="N", help="concurrent sequences")
    add("-ub", "--ubatch-size", type=int, metavar="N", help="tokens in a micro-batch")
    add("-b", "--batch-size", type=int, metavar="N", help="the most that a micro-batch may be")
    add("--runtime", default="auto", metavar="auto|ray|local", help="stages as Ray actors, or as threads")
    add("--address", metavar="HOST:PORT", help="run on this Ray cluster")
    add("--backend", default="auto", metavar="auto|torch", help="torch forces the reference back end")
    add("--rope-freq-base", type=float, metavar="X", help="RoPE's base frequency")
    add("--rope-freq-scale", type=float, metavar="X", help="stretches the context by 1/X")
    add("--rope-scaling", metavar="none|linear|yarn", help="how RoPE is stretched")
    add("--rope-scale", type=float, metavar="X", help="stretches the context by X")
    add("--yarn-orig-ctx", type=int, metavar="N", help="the context that YaRN stretches; 0: the file's")
    add(
        "--override-kv",
        action="append",
        metavar="KEY=TYPE:VALUE,...",
        help="replace the file's metadata; TYPE is int, float, bool or str",
    )
    add_manual(parser)
    _add_state(parser.add_argument_group("KV and state").add_argument)
    _add_speculation(parser.add_argument_group("speculation").add_argument)
    _add_memory(parser.add_argument_group("memory and paging").add_argument)


def add_direct_io(add: Callable[..., object]) -> None:
    add("--no-direct-io", dest="direct_io", action="store_false", help="read through the page cache")


def _add_state(add: Callable[..., object]) -> None:
    add("-ctk", "--cache-type-k", dest="key_type", metavar="f16|q8_0", help="how keys are stored")
    add("-ctv", "--cache-type-v", dest="value_type", metavar="f16|q8_0", help="how values are stored")
    add("--cache-prompt", action=BooleanOptionalAction, help="reuse the start of earlier prompts (default)")
    add(
        "-ctxcp",
        "--swa-checkpoints",
        "--ctx-checkpoints",
        dest="snapshots",
        type=int,
        metavar="N",
        help="snapshots of recurrent state for that reuse: the most for each sequence",
    )


def _add_speculation(add: Callable[..., object]) -> None:
    add("--speculation", default="auto", metavar="auto|on|off", help="check drafted tokens where that pays")
    add(
        "-md",
        "--model-draft",
        "--spec-draft-model",
        "--draft",
        dest="draft",
        metavar="MODEL",
        help="draft with this small model, besides looking text up in the context",
    )
    for bound, meaning in (("max", "the most drafts in a micro-batch"), ("min", "the least, if any")):
        flags = f"--spec-draft-n-{bound}", f"--draft-{bound}"
        add(*flags, dest=f"draft_{bound}", type=int, metavar="N", help=meaning)
    add("-td", "--threads-draft", dest="draft_threads", type=int, metavar="N", help="for the draft model")


def _add_memory(add: Callable[..., object]) -> None:
    add("--ram", metavar="SIZE", help="what the plan may use of each host, as in 1GiB (default: all free)")
    add("-fitt", "--fit-target", metavar="MiB,...", help="memory to leave free on every card, or on each")
    add("--mlock", action="store_true", help="keep the model in RAM, out of swap")
    add("--experts", default="auto", metavar="auto|stage|pool|ssd", help="where routed experts live")
    add("--expert-cache", metavar="SIZE", help="page experts through a cache of this size")
    add(
        "--prefetch", default="auto", metavar="auto|on|off", help="read the next layer's likely experts early"
    )
    add("--profile", metavar="FILE", help="warm the cache with the experts that this profile found hot")
    add("--save-profile", metavar="FILE", help="at the end, record how often each expert was used")
    add_direct_io(add)
    add("--check-tensors", action="store_true", help="first look for NaNs and infinities in the whole file")
