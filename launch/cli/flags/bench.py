"""These are the flags of `pipe bench` alone."""

from argparse import ArgumentParser


def add_bench(parser: ArgumentParser) -> None:
    """Adds the flags. It comes after `add_settings`, and replaces some of those by ones that take lists."""
    add = parser.add_argument_group("sweeps", "A LIST has commas, as in 1,8,16.").add_argument
    add(
        "-p",
        "--n-prompt",
        default="512",
        metavar="LIST",
        help="prompt tokens; 0 skips prefill (default: 512)",
    )
    add(
        "-n",
        "--n-gen",
        type=int,
        default=128,
        metavar="N",
        help="decode steps; 0 skips decode (default: 128)",
    )
    add("-d", "--n-depth", default="0", metavar="LIST", help="tokens of context before decoding (default: 0)")
    add("-np", "--parallel", dest="sequences", metavar="LIST", help="concurrent sequences (default: 1)")
    add(
        "--stages",
        metavar="LIST",
        help="use the first so many of the devices (default: 1, 2, 4, ... and all)",
    )
    add(
        "--micro-batches", metavar="LIST", help="share the sequences over so many (default: as measured best)"
    )
    add("-ub", "--ubatch-size", dest="micro_batch_tokens", metavar="LIST", help="tokens in a micro-batch")
    add("--expert-cache", dest="caches", metavar="LIST", help="page experts through caches of these sizes")
    add("-r", "--repetitions", type=int, default=5, metavar="N", help="timed runs of each test (default: 5)")
    add("--simulate", action="store_true", help="run the scheduler on modelled times; no model is loaded")
    parser.set_defaults(parallel=None, micro_batch=None, expert_cache=None)
    add = parser.add_argument_group("files").add_argument
    add("-o", "--output", metavar="NAME", help="write NAME.json, NAME.csv and NAME.png")
    add("--trace", metavar="FILE", help="write a timeline of one more run of each test, for Perfetto")
