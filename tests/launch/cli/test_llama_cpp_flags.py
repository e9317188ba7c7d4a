"""llama-server's flags and variables, with the lists read from its own source."""

import os
import re
import shlex
from typing import NamedTuple

import pytest

from launch.cli.flags.llama_cpp import foreign_flags
from launch.cli.flags.parser import Parser
from launch.cli.flags.settings import settings_from
from launch.cli.flags.variables import FLAGS, PREFIX
from launch.cli.generation import model_from, options_from
from launch.cli.parser import _launch, parse_arguments
from launch.server.api.bodies import TextBody
from pipe.errors import InputError
from pipe.settings import Settings
from pipe.settings.manual import CpuMoe


class Row(NamedTuple):
    flags: list[str]
    takes_a_value: bool
    default: str | None
    variable: str | None


@pytest.fixture(scope="module")
def rows(llama_cpp_source):
    manual = (llama_cpp_source / "tools/server/README.md").read_text()
    found = []
    for usage, meaning in re.findall(r"^\| `(-.*?)` \| (.*)", manual, re.MULTILINE):
        flags, value = re.fullmatch(r"((?:-\S+, )*\S+) ?(.*)", usage).groups()
        default = re.search(r"\(default: (-?[\d.]+|[a-z_]+(?:;\w+)+|edskypmxt|(?=\)))", meaning)
        variable = re.search(r"\(env: (LLAMA_ARG_\w+)\)", meaning)
        found.append(Row(flags.split(", "), bool(value), default and default[1], variable and variable[1]))
    assert len(found) > 250
    return found


@pytest.fixture(scope="module")
def read():
    """One parser serves hundreds of command lines."""
    _launch(parser := Parser())
    return lambda *words: parser.read(words, {})


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.startswith(PREFIX)})


def parsed(line, **variables):
    os.environ |= {PREFIX + name: value for name, value in variables.items()}
    try:
        return parse_arguments(shlex.split(line))
    finally:
        for name in variables:
            del os.environ[PREFIX + name]


def test_no_flag_of_llama_server_is_unknown(rows, read, llama_cpp_source):
    source = (llama_cpp_source / "common/arg.cpp").read_text()
    in_source = {
        flag
        for option in source.split("add_opt(common_arg(")[1:]
        if re.search(r"set_examples\([^)]*LLAMA_EXAMPLE_SERVER", option)
        for flag in re.findall(r'"(-[\w.-]+)"', re.match(r"(?:\s*(?://.*|\{[^}]*\},))*", option)[0])
    }
    assert len(in_source) > 150
    wanted = dict.fromkeys(in_source, False) | {f: row.takes_a_value for row in rows for f in row.flags}
    for flag, takes_a_value in wanted.items():
        if flag in ("-h", "--help", "--usage"):
            continue
        try:  # a flag that took too few words, or too many, would show in the model
            assert read(flag, *["1"] * takes_a_value, "a.gguf").model == "a.gguf", flag
        except InputError as error:
            assert not re.search("no flag|needs a value|too many", str(error)), flag


def test_a_flag_that_pipe_lacks_may_be_given_its_default(rows, read):
    lacking = [row for row in rows if row.flags[0] in foreign_flags() and row.default is not None]
    assert len(lacking) > 40
    for row in lacking:
        (note,) = read(row.flags[-1], *[row.default] * row.takes_a_value).notes
        assert row.flags[-1] in note and "changes nothing" in note


def test_each_variable_of_a_flag_that_pipe_has_is_read(rows):
    ours = {row.variable: row for row in rows if row.variable and row.flags[-1] not in foreign_flags()}
    assert len(ours) > 45
    _launch(parser := Parser())
    actions = parser._option_string_actions
    for variable, row in ours.items():
        assert actions[FLAGS[variable.removeprefix(PREFIX)]] is actions[row.flags[-1]]
    assert not set(FLAGS.values()) & foreign_flags().keys()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ssl-key-file key.pem", "no TLS"),
        ("--api-prefix=/secret", "prefix"),
        ("--cors-methods GET", "GET, POST"),
        ("--lora a.gguf", "no adapters"),
        ("--mirostat 2", "samplers are"),
        ("--typical 0.9", "samplers are"),
        ("--top-n-sigma 1", "samplers are"),
        ("--adaptive-target 0", "samplers are"),
        ("--samplers 'penalties;temperature;top_k;top_p;min_p'", "in that order"),
        ("--yarn-ext-factor 0", "model file"),
        ("--context-shift", "raise -c"),
        ("--no-jinja", "always run as Jinja"),
        ("--numa", "needs a value"),
        ("--draft 16", "--draft-max 16"),
        ("--reasoning perhaps", "on, off or auto"),
        ("--offline --update", "not allowed with"),
        ("-c 32q", "4096 or 4k"),
    ],
)
def test_what_would_change_an_answer_or_guard_something_is_refused(flags, cause):
    with pytest.raises(InputError, match=cause):
        parsed(f"launch {flags}")


def test_a_pasted_command_line_is_planned_with_notes(pipe, smol):
    pasted = (
        "--no-webui -cb --fit on -tb 8 --cache-reuse 256 --log-colors -ctk q4_0 -ctv BF16 -c 2k --mirostat 0"
    )
    status, out, err = pipe("plan", *pasted.split(), smol)
    assert status == 0 and "context 2048" in out.replace(",", "")
    assert err.count("changes nothing") == 7
    assert re.findall(r"-ct. (\w+): .* nearest, (\w+)", err) == [("q4_0", "q8_0"), ("bf16", "f16")]


@pytest.mark.parametrize(
    ("flag", "tokens"),
    [("-c 32k", 32768), ("-c32K", 32768), ("-c 1.5k", 1536), ("-c=1M", 1048576), ("-c 500", 500)],
)
def test_a_count_may_have_a_suffix(flag, tokens):
    assert parsed(f"run {flag}").context == tokens


def test_other_spellings_reach_the_settings():
    settings = settings_from(parsed("run -ctk q5_1 -lm mmap+mlock -hfd org/small:Q8_0 --draft-n 4"))
    assert (settings.key_type, settings.mlock) == ("q8_0", True)
    assert (settings.draft, settings.draft_max) == ("hf://org/small:Q8_0", 4)


@pytest.mark.parametrize("repo", ["org/repo@v1", "hf.co/org/repo", "https://huggingface.co/org/repo"])
def test_a_hub_name_passes_through(repo):
    assert parsed(f"run -hf {repo}:Q8_0").model == f"hf://{repo}:Q8_0"
    assert parsed(f"run -hf {repo}:Q8_0 -hff a.gguf").model == f"hf://{repo}:a.gguf"


def test_the_reasoning_flags_fill_the_options():
    default = options_from(parsed("launch --reasoning auto --reasoning-effort default"))
    assert default == options_from(parsed("launch")) and default.prefill_assistant
    flags = "-rea off --reasoning-effort low --reasoning-format none --reasoning-budget 1k"
    more = "--reasoning-budget-message Enough. --no-prefill-assistant --no-reasoning-preserve"
    options = options_from(parsed(f"launch {flags} {more}"))
    assert (options.thinking, options.reasoning_effort, options.reasoning_format) == (False, "low", "none")
    assert (options.reasoning_budget, options.reasoning_budget_message) == (1024, "Enough.")
    assert not options.prefill_assistant and options.template_variables["clear_thinking"]


def test_a_grammar_or_schema_holds_the_answer(smol, tmp_path):
    (tmp_path / "g").write_text('root ::= "maybe"\n', "utf-8-sig", newline="\r\n")
    assert options_from(parsed(f"run --grammar-file {tmp_path / 'g'}")).gbnf == 'root ::= "maybe"\n'
    arguments = parsed(f"""launch {smol} -j '{{"const": 7}}'""")
    model, defaults = model_from(arguments, Settings(context=64)), options_from(arguments)
    assert defaults.schema == {"const": 7}
    assert TextBody.parse({"prompt": "Hi"}).prepare(model, defaults)[0].constraint is not None


def test_variables_stand_in_for_flags():
    arguments = parsed(
        "launch", MODEL="a.gguf", CTX_SIZE="4k", PORT="81", THINK_BUDGET="0", ALIAS="", OFFLINE="1"
    )
    assert (arguments.model, arguments.context, arguments.port) == ("a.gguf", 4096, 81)
    assert (arguments.reasoning_budget, arguments.alias, arguments.offline) == (0, None, True)
    assert parsed("tokenize", HF_REPO="org/repo", HF_FILE="a.gguf").model == "hf://org/repo:a.gguf"
    assert parsed("selftest", DEVICE="CUDA0").devices is None


@pytest.mark.parametrize(
    ("variables", "value"),
    [
        ({"CACHE_PROMPT": "enabled"}, True),
        ({"CACHE_PROMPT": "0"}, False),
        ({"CACHE_PROMPT": "False"}, False),
        ({"CACHE_PROMPT": "1", "NO_CACHE_PROMPT": "0"}, False),
        ({"NO_CACHE_PROMPT": ""}, False),
    ],
)
def test_a_switch_reads_as_in_llama_cpp(variables, value):
    assert parsed("run", **variables).cache_prompt is value
    assert parsed("run --cache-prompt", **variables).cache_prompt


def test_the_command_line_wins():
    variables = {"HF_REPO": "org/repo", "HF_FILE": "b.gguf", "CTX_SIZE": "bad", "CHAT_TEMPLATE": "chatml"}
    arguments = parsed("run -c9 --raw -- -a.gguf", **variables, TOP_K="3")
    assert (arguments.model, arguments.context, arguments.chat_template) == ("-a.gguf", 9, None)
    assert parsed("run -ot exps=CUDA0", CPU_MOE="1").overrides == ["exps=CUDA0", CpuMoe()]
    assert parsed("run", CPU_MOE="1", OVERRIDE_TENSOR="exps=CUDA0").overrides == ["exps=CUDA0", CpuMoe()]
    assert parsed("run", CPU_MOE="0").overrides is None
    assert parsed("run --plan p.json", N_GPU_LAYERS="99").gpu_layers is None
    assert not parsed("run --update", OFFLINE="1").offline


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("CTX_SIZE", "many", "invalid int"),
        ("OFFLINE", "yes", "must be 1, true"),
        ("API_KEY_FILE", "", "is empty"),
        ("SSL_CERT_FILE", "c.pem", "protection"),
        ("API_PREFIX", "/hidden", "protection"),
        ("CORS_METHODS", "GET", "protection"),
        ("MODEL_URL", "https://example.com/a.gguf", "name a MODEL"),
    ],
)
def test_a_variable_that_cannot_be_followed_stops_the_start(name, value, cause):
    with pytest.raises(InputError, match=f"{PREFIX}{name}.*{cause}"):
        parsed("launch", **{name: value})


def test_other_variables_are_named_but_not_quoted(pipe):
    os.environ |= {"LLAMA_ARG_CONNECT_CODE": "hunter2", "LLAMA_ARG_SSL_KEY_FILE": "k", "LLAMA_ARG_TOP_K": "1"}
    err = pipe("run", "absent.gguf", "-p", "Hi").err
    assert "ignores them: LLAMA_ARG_CONNECT_CODE, LLAMA_ARG_SSL_KEY_FILE\n" in err and "hunter2" not in err


@pytest.mark.parametrize("flag", ["--api-key", "-hft"])
def test_a_secret_in_a_jobs_command_is_warned_of(pipe, flag):
    command = ("launch", "absent.gguf", "--port", 0, flag, "hunter2")
    assert "Ray shows" not in pipe(*command).err
    os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"] = "{}"
    err = pipe(*command).err
    assert "Ray shows" in err and "hunter2" not in err
