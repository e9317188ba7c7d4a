"""Where a model runs, and in how much memory."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterator

from launch.cli.flags.manual import add_manual
from launch.cli.flags.values import token_count

_NEAREST_KV_TYPES = {
    **dict.fromkeys(("f32", "bf16"), "f16"),
    **dict.fromkeys(("f8_e4m3", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"), "q8_0"),
}
_LOAD_MODES = ("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")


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
    add(
        "-c",
        "--ctx-size",
        type=token_count,
        metavar="N",
        help="KV tokens for all sequences, as in 32k; 0: the trained length (default: as much of it as fits)",
    )
    add("-np", "--parallel", type=int, default=parallel, metavar="N", help="concurrent sequences")
    add("-ub", "--ubatch-size", type=token_count, metavar="N", help="tokens in a micro-batch")
    add("-b", "--batch-size", type=token_count, metavar="N", help="the most that a micro-batch may be")
    add("--runtime", default="auto", metavar="auto|ray|local", help="stages as Ray actors, or as threads")
    add("--address", metavar="HOST:PORT", help="run on this Ray cluster")
    add("--backend", default="auto", metavar="auto|torch", help="torch forces the reference back end")
    add("--rope-freq-base", type=float, metavar="X", help="RoPE's base frequency")
    add("--rope-freq-scale", type=float, metavar="X", help="stretches the context by 1/X")
    add("--rope-scaling", metavar="none|linear|yarn", help="how RoPE is stretched")
    add("--rope-scale", type=float, metavar="X", help="stretches the context by X")
    add(
        "--yarn-orig-ctx",
        type=token_count,
        metavar="N",
        help="the context that YaRN stretches; 0: the file's",
    )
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


def take_nearest(arguments: Namespace) -> Iterator[str]:
    """Replaces llama.cpp's values by the nearest that pipe has, and yields a note for each."""
    for flag, name in (("-ctk", "key_type"), ("-ctv", "value_type")):
        if nearest := _NEAREST_KV_TYPES.get(asked := getattr(arguments, name)):
            setattr(arguments, name, nearest)
            yield f"{flag} {asked}: pipe lacks that type, and takes the nearest, {nearest}"
    if "mlock" in (arguments.load_mode or ""):
        arguments.mlock = True
    elif arguments.load_mode:
        yield f"--load-mode {arguments.load_mode} changes nothing: weights are always read, never mapped"


def _add_state(add: Callable[..., object]) -> None:
    for letter, part in (("k", "key"), ("v", "value")):
        flags = f"-ct{letter}", f"--cache-type-{letter}"
        add(*flags, dest=f"{part}_type", type=str.lower, metavar="f16|q8_0", help=f"how {part}s are stored")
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
    on_hub = "-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf"
    add(*on_hub, dest="draft", type="hf://{}".format, metavar="ORG/REPO[:QUANT]", help="the same, on the hub")
    most, least = (
        ("--spec-draft-n-max", "--draft-n", "--draft-max"),
        ("--spec-draft-n-min", "--draft-n-min", "--draft-min"),
    )
    add(*most, dest="draft_max", type=int, metavar="N", help="the most drafts in a micro-batch")
    add(*least, dest="draft_min", type=int, metavar="N", help="the least, if any")
    add(
        "-td",
        "--spec-draft-threads",
        "--threads-draft",
        dest="draft_threads",
        type=int,
        metavar="N",
        help="for the draft model",
    )


def _add_memory(add: Callable[..., object]) -> None:
    add("--ram", metavar="SIZE", help="what the plan may use of each host, as in 1GiB (default: all free)")
    add("-fitt", "--fit-target", metavar="MiB,...", help="memory to leave free on every card, or on each")
    add("--mlock", action="store_true", help="keep the model in RAM, out of swap")
    add("-lm", "--load-mode", choices=_LOAD_MODES, help=SUPPRESS)  # llama.cpp's way to say --mlock
    add("--experts", default="auto", metavar="auto|stage|pool|ssd", help="where routed experts live")
    add("--expert-cache", metavar="SIZE", help="page experts through a cache of this size")
    add(
        "--prefetch", default="auto", metavar="auto|on|off", help="read the next layer's likely experts early"
    )
    add("--profile", metavar="FILE", help="warm the cache with the experts that this profile found hot")
    add("--save-profile", metavar="FILE", help="at the end, record how often each expert was used")
    add_direct_io(add)
    add("--check-tensors", action="store_true", help="first look for NaNs and infinities in the whole file")
