"""`pipe list` shows the models that are downloaded or converted."""

import json
import logging
import time
from argparse import Namespace

from launch.output.terminal import table
from pipe.formats.inventory import stored_models
from pipe.units import format_size

FORMAT_VERSION = 1


def execute(arguments: Namespace) -> None:
    models = stored_models()
    if arguments.json:
        listed = [
            {
                "name": m.name,
                "kind": m.kind,
                "bytes": m.bytes,
                "modified": m.modified,
                "removable": bool(m.remove),
            }
            for m in models
        ]
        print(json.dumps({"version": FORMAT_VERSION, "models": listed}))
    elif models:
        rows = [
            (
                each.name,
                format_size(each.bytes),
                time.strftime("%Y-%m-%d", time.localtime(each.modified)),
                each.kind if each.remove else f"{each.kind}, shared with other programs",
            )
            for each in models
        ]
        print(table([("name", "size", "modified", "kind"), *rows]))
    else:
        logging.getLogger("pipe").info("no model is here yet; `pipe pull org/repo:QUANT` fetches one")
