"""`pipe tokenize` turns text into token ids."""

import json
from argparse import Namespace

from launch.cli.input import exact_text, is_terminal
from pipe.errors import InputError
from pipe.formats.locate import open_model
from pipe.text.tokenizer.tokenizer import load_tokenizer


def execute(arguments: Namespace) -> None:
    if arguments.prompt is None and arguments.file is None and is_terminal():
        raise InputError("there is no text: give -p TEXT or -f FILE")
    tokenizer = load_tokenizer(open_model(arguments.model, load_tokenizer))
    text = exact_text(arguments.prompt, arguments.file)
    print(
        json.dumps(tokenizer.encode(text, add_bos=arguments.add_bos, parse_special=arguments.parse_special))
    )
