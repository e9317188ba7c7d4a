"""These are the flags of `pipe launch` alone."""

from argparse import SUPPRESS, ArgumentParser


def add_server(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8080, help="0 picks a free one (default: 8080)")
    add("-a", "--alias", metavar="NAME", help="the model's name in replies")
    add(
        "--api-key",
        action="append",
        metavar="KEY,...",
        help="require one of these keys (default: $PIPE_API_KEY, if set)",
    )
    add("--api-key-file", action="append", metavar="FILE", help="the same, with one key to a line")
    add("--cors-origins", metavar="ORIGIN,...", help="web pages that may call the server; * is any")
    add(
        "--allowed-hosts", metavar="NAME,...", help="on loopback, further names for the Host header; * is any"
    )
    add(
        "--drain-timeout",
        type=float,
        metavar="SECONDS",
        help="how long SIGTERM lets answers go on (default: 30)",
    )
    add("--metrics", action="store_true", help=SUPPRESS)  # llama.cpp's users type it; it is always on
