"""These are the flags and values of llama.cpp that pipe lacks. Each is ignored, refused or replaced."""

import re
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

# In both tables, | joins a flag's spellings, = marks one that takes a value, and ? an optional on|off|auto.
# These cannot change an answer.
_IGNORED = {
    "pipe has one attention kernel for each device": "-fa|--flash-attn?",
    "chat templates always run as Jinja": "--jinja",
    "weights are always read, never mapped": "--mmap --no-mmap -lzm|--lazy-mode= -dio|--direct-io",
    "pipe lays out and loads weights in one way": "--repack -nr|--no-repack --no-host --warmup --no-warmup",
    "the planner fits whatever the other flags leave open": "-fit|--fit? -fitc|--fit-ctx=",
    "a layer's KV cache and dense weights stay with its stage": """-kvo|--kv-offload -nkvo|--no-kv-offload
        -ncffn|--n-cpu-ffn=""",
    "the planner decides where experts are computed": """--op-offload --no-op-offload --moe-cache-mib=
        --moe-cache-cpu-share=""",
    "-t sets the threads of both prefill and decode": "-tb|--threads-batch=",
    "pipe schedules its own threads; start it with taskset, numactl or nice to confine them": """--numa=
        -C|--cpu-mask= -Cr|--cpu-range= --cpu-strict= --prio= --poll= -Cb|--cpu-mask-batch=
        -Crb|--cpu-range-batch= --cpu-strict-batch= --prio-batch= --poll-batch=""",
    "requests are always batched continuously, in one paged KV cache": """-cb|--cont-batching
        -nocb|--no-cont-batching -kvu|--kv-unified -no-kvu|--no-kv-unified -dt|--defrag-thold=""",
    "pipe decides which prefixes to keep; see --cache-ram and --cache-dir": """--swa-full --cache-reuse=
        --slot-save-path= --cache-idle-slots --no-cache-idle-slots -cms|--checkpoint-min-step=
        -sps|--slot-prompt-similarity=""",
    "the context is never shifted": "--no-context-shift --keep=",
    "the last stage always samples": "-bs|--backend-sampling",
    "it tunes a sampler that pipe lacks": """--xtc-threshold= --dry-base= --dry-allowed-length=
        --dry-penalty-last-n= --dry-sequence-breaker= --adaptive-decay= --dynatemp-exp= --mirostat-lr=
        --mirostat-ent=""",
    "backslashes are always plain text": "--no-escape",
    "reasoning and tool calls are parsed by default": "--no-skip-chat-parsing",
    "pipe decides how to draft; see --speculation": """--spec-default --spec-draft-sampling=
        --spec-draft-p-split|--draft-p-split= --spec-draft-p-min|--draft-p-min= --spec-draft-backend-sampling
        --no-spec-draft-backend-sampling -lcs|--lookup-cache-static= -lcd|--lookup-cache-dynamic=
        --spec-ngram-mod-n-min= --spec-ngram-mod-n-max= --spec-ngram-mod-n-match= --spec-ngram-size-n=
        --spec-ngram-size-m= --spec-ngram-min-hits= --spec-ngram-simple-size-n= --spec-ngram-simple-size-m=
        --spec-ngram-simple-min-hits= --spec-ngram-map-k-size-n= --spec-ngram-map-k-size-m=
        --spec-ngram-map-k-min-hits= --spec-ngram-map-k4v-size-n= --spec-ngram-map-k4v-size-m=
        --spec-ngram-map-k4v-min-hits=""",
    "the planner places and sizes the draft model, and -td sets its threads": """-cd|--ctx-size-draft=
        -ngld|--spec-draft-ngl|--gpu-layers-draft|--n-gpu-layers-draft= --spec-draft-n-ubatch=
        -devd|--spec-draft-device|--device-draft= -otd|--spec-draft-override-tensor|--override-tensor-draft=
        -cmoed|--spec-draft-cpu-moe|--cpu-moe-draft -ctkd|--spec-draft-type-k|--cache-type-k-draft=
        -ncmoed|--spec-draft-n-cpu-moe|--spec-draft-ncmoe|--n-cpu-moe-draft= --spec-draft-prio|--prio-draft=
        -ctvd|--spec-draft-type-v|--cache-type-v-draft= -tbd|--spec-draft-threads-batch|--threads-batch-draft=
        -Cd|--spec-draft-cpu-mask|--cpu-mask-draft= -Crd|--spec-draft-cpu-range|--cpu-range-draft=
        -Cbd|--spec-draft-cpu-mask-batch|--cpu-mask-batch-draft= --spec-draft-cpu-strict|--cpu-strict-draft=
        --spec-draft-cpu-strict-batch|--cpu-strict-batch-draft= --spec-draft-poll|--poll-draft=
        --spec-draft-prio-batch|--prio-batch-draft= --spec-draft-poll-batch|--poll-batch-draft=""",
    "the log has one form and no prompts in it; see -v and --log-file": """--log-disable --log-colors?
        -lv|--verbosity|--log-verbosity= --log-jsonl --no-log-jsonl --log-prefix --no-log-prefix
        --log-timestamps --no-log-timestamps --log-prompts-dir= --verbose-prompt""",
    "speed is always reported": "--perf --no-perf --show-timings --no-show-timings",
    "pipe run prints the answer alone": "--display-prompt --no-display-prompt -co|--color? --simple-io",
    "pipe run answers a prompt once": "-st|--single-turn",
    "pipe reads and writes text alone": """--mmproj-auto --no-mmproj|--no-mmproj-auto --mmproj-offload
        --no-mmproj-offload -mmdev|--mmproj-device= --image-min-tokens= --image-max-tokens=
        --mtmd-batch-max-tokens= --video-fps= --video-timestamp-interval= --video-ffmpeg-dir= --media-path=
        --media-allow-private-urls --tts-lang= --tts-voice=""",
    "the server has no route that it affects": """--slots --no-slots --props --pooling=
        --embd-normalize= --spm-infill --lora-init-without-apply --tags=""",
    "the server always has its own page at /, which holds no data and needs any key to call the API": """
        --ui|--webui --no-ui|--no-webui --ui-config|--webui-config= --ui-config-file|--webui-config-file=
        --path=""",
    "the HTTP server has fixed settings": "-to|--timeout= --threads-http= --sse-ping-interval= --reuse-port",
    "pages of other origins may never send cookies": "--cors-credentials --no-cors-credentials",
    "the server runs no tools and proxies nothing": """-no-ag|--no-agent --allow-unauthenticated-tools
        --no-ui-mcp-proxy|--no-webui-mcp-proxy --ui-mcp-proxy-allow-private-urls --tools-runtime=""",
    "a server keeps its one model loaded": """--models-max= --models-memory-margin= --models-autoload
        --no-models-autoload --sleep-idle-seconds=""",
}

# After the = comes what asks for nothing, and is ignored: a number, a bound such as <0, or an empty value.
_REFUSED = {
    "pipe has no TLS; put a proxy that has it before the server": "--ssl-key-file= --ssl-cert-file=",
    "routes cannot move under a prefix; a proxy can add one, and --api-key-file guards them": "--api-prefix=",
    "pages that --cors-origins admits may use GET, POST and any header": "--cors-methods= --cors-headers=",
    "pipe's samplers are the penalties, top-k, top-p, min-p and temperature, in that order": """--samplers=
        --sampler-seq|--sampling-seq= --top-nsigma|--top-n-sigma=<=0 --xtc-probability=0 --dry-multiplier=0
        --typical|--typical-p=1 --adaptive-target=<0 --dynatemp-range=0 --mirostat=0""",
    "YaRN's other parameters come from the model file": """--yarn-ext-factor=<0 --yarn-attn-factor=<0
        --yarn-beta-slow=<0 --yarn-beta-fast=<0""",
    "pipe lacks self-extend; --rope-scale stretches the context": "-gan|--grp-attn-n=1 -gaw|--grp-attn-w=512",
    "an answer ends when the context is full, and no text is dropped; raise -c": "--context-shift",
    "all sequences share the context of -c, with no limit for each": "--kv-unified-per-slot=0",
    "pipe applies no adapters or control vectors; merge them into the model": """--lora= --lora-scaled=
        --control-vector= --control-vector-scaled= --control-vector-layer-range=""",
    "a request sets its own logit_bias and stop": "-l|--logit-bias= -r|--reverse-prompt=",
    "control tokens are left out of the text; the ids of an answer show them": "-sp|--special",
    "backslashes are always plain text; the shell's $'...' makes a line break": "-e|--escape",
    "chat templates always run as Jinja; --chat-template names a built-in one": "--no-jinja",
    "tool calls are always parsed; --reasoning-format none leaves reasoning in": "--skip-chat-parsing",
    "a draft is kept only if the model would have sampled it": "--spec-synth-len= --spec-synth-rates=",
    "pipe reads text alone": "-mm|--mmproj= -mmu|--mmproj-url= --image|--audio|--video= -bf|--binary-file=",
    "pipe generates text, and has no embeddings": "--embedding|--embeddings --rerank|--reranking",
    "the server runs no tools and proxies nothing": """--tools= -ag|--agent --mcp-servers-config=
        --mcp-servers-json= --ui-mcp-proxy|--webui-mcp-proxy""",
    "the server opens no tunnel; it listens on --host": "--connect --connect-code=",
    "pipe reaches other machines through Ray; see --address": "--rpc=",
    "a server has one model; start one for each": "--models-dir= --models-preset=",
    "models come from files and the hub; download this one first": "-mu|--model-url= -dr|--docker-repo=",
    "the shards of a model must lie in one folder": "--shard|--ple=",
    "pipe has no presets; name the model with -hf": """--embd-gemma-default --fim-qwen-1.5b-default
        --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-7b-spec --fim-qwen-14b-spec
        --fim-qwen-30b-default --gpt-oss-20b-default --gpt-oss-120b-default --vision-gemma-4b-default
        --vision-gemma-12b-default""",
    "pipe run chats when a terminal gives it no prompt": """-cnv|--conversation -i|--interactive
        -if|--interactive-first""",
    "pipe run --raw continues a prompt with no chat template": "-no-cnv|--no-conversation",
    "pipe plan shows the devices": "--list-devices",
    "`pipe list` shows the models that are here": "-cl|--cache-list",
    "`pipe completion bash` prints the script": "--completion-bash",
}

_NEAREST_KV_TYPES = {
    **dict.fromkeys(("f32", "bf16"), "f16"),
    **dict.fromkeys(("f8_e4m3", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"), "q8_0"),
}
_LOAD_MODES = ("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")


def add_load_mode(parser: ArgumentParser) -> None:
    """Adds llama.cpp's way to say --mlock."""
    parser.add_argument("-lm", "--load-mode", choices=_LOAD_MODES, help=SUPPRESS)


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


class Foreign(NamedTuple):
    """A foreign flag is one of llama.cpp that pipe ignores or refuses."""

    name: str  # its first spelling
    reason: str
    takes: str  # "=" a value, "?" perhaps a switch word, or "" nothing
    harmless: Callable[[str], bool]  # with this value


@cache
def foreign_flags() -> dict[str, Foreign]:
    return dict(_read_tables())


def _read_tables() -> Iterator[tuple[str, Foreign]]:
    for table in (_IGNORED, _REFUSED):
        for reason, entries in table.items():
            for entry in entries.split():
                names, takes, idle = entry.partition("?" if entry.endswith("?") else "=")
                spellings = names.split("|")
                harmless = (lambda _: True) if table is _IGNORED else _idle_test(spellings[0], takes, idle)
                yield from ((each, Foreign(spellings[0], reason, takes, harmless)) for each in spellings)


def _idle_test(flag: str, takes: str, idle: str) -> Callable[[str], bool]:
    if flag == "--samplers":
        return lambda names: _is_pipes_order("".join(_letter(name) for name in re.split("[;,]", names)))
    if flag == "--sampler-seq":
        return _is_pipes_order
    if idle:
        return lambda value: _is_number(value, idle)
    return lambda value: bool(takes) and not value


def _is_number(value: str, idle: str) -> bool:
    try:
        number, bound = float(value), float(idle.lstrip("<="))
    except ValueError:
        return False
    return (number < bound and "<" in idle) or (number == bound and ("<" not in idle or "=" in idle))


def _letter(sampler: str) -> str:
    """Spells a sampler as --sampler-seq does."""
    letters = {"penalties": "e", "top_k": "k", "top_p": "p", "min_p": "m", "temperature": "t", "temp": "t"}
    lacking = {"dry": "d", "top_n_sigma": "s", "typ_p": "y", "typical_p": "y", "xtc": "x", "": ""}
    return (letters | lacking).get(sampler.strip().replace("-", "_"), "?")


def _is_pipes_order(letters: str) -> bool:
    """Says whether the samplers are in pipe's order. Those that pipe lacks are off, so may stand anywhere."""
    return re.sub("[dsyx]", "", letters) == "ekpmt"
