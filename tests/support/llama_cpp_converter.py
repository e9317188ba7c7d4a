"""Runs llama.cpp's converter on models without a tokenizer.

As a script it takes llama.cpp's source folder, and reads a JSON list of the converter's command lines.
It needs a process of its own, since the converter brings its own version of the gguf package.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def convert_all(source, jobs):
    """Each job is a model's folder, the file to write, and any flags."""
    lines = [
        [str(folder), "--outfile", str(path), "--outtype", "f32", *flags] for folder, path, *flags in jobs
    ]
    done = subprocess.run(
        [sys.executable, __file__, source], input=json.dumps(lines), text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


def _main():
    source = Path(sys.argv[1])
    sys.path[:1] = [str(source), str(source / "gguf-py")]
    import convert_hf_to_gguf as converter
    from conversion.base import TextModel

    prepare = TextModel.prepare_metadata

    def without_vocabulary(model, vocab_only):
        model.set_vocab = lambda: None
        prepare(model, vocab_only)

    TextModel.prepare_metadata = without_vocabulary
    names = dict(converter.gguf.TensorNameMap.block_mappings_cfg)
    for folder, *options in json.load(sys.stdin):
        converter.gguf.TensorNameMap.block_mappings_cfg = dict(names)  # some architectures overwrite entries
        _forget_flags(TextModel)
        with tempfile.TemporaryDirectory() as copy:
            _link_with_vocabulary(Path(folder), Path(copy))
            sys.argv[1:] = [copy, *options]
            converter.main()


def _forget_flags(kind):
    """The converter keeps these on a model's class."""
    kind.no_mtp = kind.mtp_only = False
    for each in kind.__subclasses__():
        _forget_flags(each)


def _link_with_vocabulary(folder, copy):
    """Gemma's class cuts the embedding to the length of tokenizer.json."""
    for path in folder.iterdir():
        (copy / path.name).symlink_to(path.resolve())
    if not (tokenizer := copy / "tokenizer.json").exists():
        config = json.loads((folder / "config.json").read_text())
        size = config.get("text_config", config)["vocab_size"]
        vocabulary = {str(token): token for token in range(size)}
        tokenizer.write_text(json.dumps({"model": {"vocab": vocabulary}, "added_tokens": []}))


if __name__ == "__main__":
    _main()
