from contextlib import closing

import pytest

from launch.cli.access import access_from
from launch.cli.commands import launch
from launch.cli.generation import model_from
from launch.cli.parser import parse_arguments
from pipe.errors import InputError
from pipe.settings import Settings

SAVED = [(newline, encoding) for newline in ("\n", "\r\n") for encoding in ("utf-8", "utf-8-sig", "utf-16")]


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("PIPE_API_KEY", "LLAMA_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def access(*flags, loopback=True):
    return access_from(parse_arguments(["launch", *map(str, flags)]), loopback=loopback)


def test_keys(monkeypatch):
    assert access().keys == []
    monkeypatch.setenv("PIPE_API_KEY", "a, b")
    assert (access().keys, access("--api-key", "c").keys) == (["a", "b"], ["c"])


@pytest.mark.parametrize(("newline", "encoding"), SAVED)
def test_a_file_of_keys(tmp_path, newline, encoding):
    (tmp_path / "keys").write_text("a \n\n# old\nb\n", encoding, newline=newline)
    assert access("--api-key-file", tmp_path / "keys").keys == ["a", "b"]


@pytest.mark.parametrize(
    "text",
    [
        "sk-a1,sk-b2",
        "sk-a1; sk-b2,",
        '"sk-a1", "sk-b2"',
        "sk-a1  # laptop, old\nsk-b2\t#phone",
        "PIPE_API_KEY=sk-a1\nexport LLAMA_API_KEY='sk-b2' # phone",
        'api_key = "sk-a1,sk-b2"',
    ],
)
def test_keys_as_people_write_them(tmp_path, text):
    (tmp_path / "keys").write_text(text)
    assert access("--api-key-file", tmp_path / "keys").keys == ["sk-a1", "sk-b2"]


def test_no_remark_or_name_becomes_a_key(tmp_path):
    (file := tmp_path / "keys").write_text("; staff\n;sk-old1\nsk-a1\nalpha,beta\n")
    assert access("--api-key-file", file).keys == ["sk-a1", "alpha", "beta"]
    for line in ("alice,sk-a1", "sk-a1 ; phone", '"a #b"'):
        file.write_text(f"name,key\n{line}\n")
        with pytest.raises(InputError, match="line 2"):
            access("--api-key-file", file)


def test_a_key_keeps_its_own_punctuation(tmp_path):
    keys = ["QUJD==", "QU_dRA=", "a#b", "x/y+z=w", "p$d!9"]
    (tmp_path / "keys").write_text("\n".join([*keys, '"x,$9"', '"AB=cd"']))
    assert access("--api-key-file", tmp_path / "keys").keys == [*keys, "x,$9", "AB=cd"]


@pytest.mark.parametrize(
    "line",
    ["sk b2", "port=8080", "PIPE_API_KEY=", "PIPE_API_KEY=${KEY}", "x,$9q", "```text", "[keys]", "---"],
)
def test_a_line_that_is_no_key_is_named_but_not_quoted(tmp_path, line):
    (tmp_path / "keys").write_text(f"# keys\nsk-a1\n{line}\n")
    with pytest.raises(InputError, match="keys: line 3") as refusal:
        access("--api-key-file", tmp_path / "keys")
    assert line not in str(refusal.value)


def test_the_variable_for_a_file_of_keys_guards_the_server(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).write_text(name)
    monkeypatch.setenv("LLAMA_ARG_API_KEY_FILE", str(tmp_path / "a"))
    assert access().keys == ["a"]
    monkeypatch.setenv("LLAMA_API_KEY", "c")
    assert access().keys == ["a", "c"]
    assert access("--api-key", "d", "--api-key", "e").keys == ["d", "e", "a"]
    assert access("--api-key-file", tmp_path / "b").keys == ["b"]


def test_the_host_header_is_checked_on_loopback_or_on_request():
    assert access().hosts is not None
    assert access(loopback=False).hosts is access("--allowed-hosts", "*").hosts is None
    assert "box" in access("--allowed-hosts", "Box", loopback=False).hosts


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--api-key", ""), "holds no key"),
        (("--api-key", "a b"), "visible ASCII"),
        (("--cors-origins", "localhost:3000"), "origins such as"),
        (("--allowed-hosts", "box:80"), "no scheme or port"),
        (("--drain-timeout", "nan"), "--drain-timeout must be"),
        (("--chat-template-kwargs", "[]"), "should hold a JSON object, such as"),
        (("--chat-template-file", "absent"), "absent: cannot be read"),
    ],
)
def test_bad_flags(pipe, smol, flags, cause):
    status, _, err = pipe("launch", smol, "--port", 0, *flags)
    assert status == 2 and cause in err


@pytest.mark.parametrize(("flags", "warned"), [((), True), (("--api-key", "a"), False)])
def test_a_wider_address_without_a_key_gets_a_warning(pipe, monkeypatch, flags, warned):
    monkeypatch.setattr(launch, "is_loopback", lambda listener: False)
    assert ("not a loopback address" in pipe("launch", "absent.gguf", "--port", 0, *flags).err) == warned


def test_the_model_of_a_saved_plan_is_served_under_its_own_name(pipe, smol, tmp_path, monkeypatch):
    def stop_before_serving(service, access):
        raise InputError(f"would serve {service.name}.")

    monkeypatch.setattr(launch, "make_app", stop_before_serving)
    assert pipe("plan", smol, "--devices", "cpu", "-c", 64, "--save", tmp_path / "plan.json").status == 0
    assert f"would serve {smol.name}." in pipe("launch", "--plan", tmp_path / "plan.json", "--port", 0).err


def test_a_template_may_be_given_as_text(smol):
    arguments = parse_arguments(["run", str(smol), "--chat-template", "Q: {{ messages[0].content }}"])
    with closing(model_from(arguments, Settings(context=64))) as model:
        assert model.template.render([{"role": "user", "content": "Hi"}]) == "Q: Hi"


def test_a_template_file(smol, tmp_path):
    def load(text):
        (tmp_path / "t").write_text(text, "utf-8-sig", newline="\r\n")
        return model_from(
            parse_arguments(["run", str(smol), "--chat-template-file", str(tmp_path / "t")]),
            Settings(context=64),
        )

    model = load("Q: {{ messages[0].content }}\nA:\n\n")
    assert model.template.render([{"role": "user", "content": "Hi"}]) == "Q: Hi\nA:\n"
    model.close()
    for text, cause in (
        ("\n{{ a b }}", "does not parse at line 2"),
        ('{"a": "{{ a }}"}', "not a Jinja template"),
    ):
        with pytest.raises(InputError, match=cause):
            load(text)
