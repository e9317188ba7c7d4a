"""When a plan has an MTP head, what it sets aside for it, and which heads it refuses."""

from dataclasses import replace
from functools import cache

import pytest

from bench.support.models.ling_shaped import ling_tiny
from bench.support.models.qwen35_shaped import qwen35_dense
from bench.support.models.random_files import write_shaped
from launch.cli.flags.settings import settings_from
from launch.cli.parser import parse_arguments
from launch.output.plan_text import describe
from pipe.errors import InputError
from pipe.formats.gguf.reader import open_gguf
from pipe.planning.planner import make_plan
from pipe.planning.saved import save_plan
from tests.support.hardware import GIB, host

LING, DENSE = ling_tiny(mtp=True), qwen35_dense()


def plan(checkpoint, *flags, on=None):
    arguments = parse_arguments(["plan", "-c", "4096", *map(str, flags)])
    return make_plan(checkpoint, settings_from(arguments), [on or host(cores=8)])


def written(path, shape, keeps=lambda name: True, **keys):
    tensors = [each for each in shape.tensors if keeps(each.name)]
    shape = replace(shape, tensors=tensors, hyperparameters=shape.hyperparameters | keys, vocabulary=None)
    write_shaped(path, shape, sparse=True)
    return open_gguf(path)


def head_file(path, shape, **keys):
    block = f"blk.{shape.hyperparameters['block_count'] - 1}."
    return written(path, shape, lambda name: name.startswith(block) or "blk" not in name, **keys).path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    shapes = {"ling": LING, "dense": DENSE, "headless": ling_tiny()}
    return cache(lambda name: written(tmp_path_factory.mktemp(name) / "model.gguf", shapes[name]))


@pytest.mark.parametrize(
    ("flags", "has_head"),
    [
        ("", True),
        ("--mtp off", False),
        ("--speculation off", False),
        ("--spec-type none", False),
        ("--spec-type ngram-mod", True),
        ("--ram 1GiB", False),
        ("--ram 2GiB --spec-type ngram-mod,draft-mtp", True),
        ("--backend torch", False),
        ("-ub 1", False),
        ("--draft-min 9", False),
    ],
)
def test_a_head_is_on_where_it_pays_or_is_asked_for(files, flags, has_head):
    made = plan(files("ling"), *flags.split())
    assert made.fits and bool(made.mtp) == has_head == ("the context and the MTP head" in describe(made))


def test_a_head_whose_rows_would_wait_for_missed_experts_is_left_out_by_name(files):
    flags = "--devices", "cuda:0", "--pcie-speed", "5GB/s", "--ram-speed", "10GB/s"
    made = plan(files("ling"), *flags, on=host(2 * GIB))
    assert made.fits and not made.mtp
    assert any("MTP head is not loaded" in each for each in made.warnings)


@pytest.mark.parametrize("devices", ["cpu,cpu", "cuda:0,cuda:1"])
def test_the_last_stage_pays_for_the_head_and_gets_fewer_layers(files, devices):
    on = host(8 * GIB, 8 * GIB)
    without, made = (
        plan(files("dense"), "--devices", devices, "--mtp", each, on=on) for each in ("off", "auto")
    )
    assert made.stages[1].layers[0] > without.stages[1].layers[0]
    flags = "--devices", devices.split(",")[0], "--mtp"
    (plain,), (drafting,) = (plan(files("dense"), *flags, each, on=on).stages for each in ("off", "on"))
    head = sum(each.size for each in DENSE.tensors if each.name.startswith("blk.32."))
    first_rows = 32768 * DENSE.tensors[0].size // DENSE.tensors[0].shape[0]
    assert drafting.memory.weights - plain.memory.weights == pytest.approx(head + first_rows, rel=0.002)
    assert drafting.memory.kv > plain.memory.kv and drafting.cost.seconds(1, 1, 9) > plain.cost.seconds(
        1, 1, 9
    )


def test_a_saved_plan_has_the_head_again(files, tmp_path):
    made, path = plan(files("dense"), "--devices", "cpu,cpu"), tmp_path / "plan.json"
    save_plan(path, made, files("dense"))
    again = plan(files("dense"), "--plan", path)
    assert again.mtp == made.mtp and again.stages == made.stages
    assert not plan(files("dense"), "--plan", path, "--mtp", "off").mtp


def test_a_saved_plan_without_room_for_the_head_keeps_its_other_drafts(files, tmp_path):
    on, path = host(6 * GIB), tmp_path / "plan.json"
    save_plan(
        path, made := plan(files("dense"), "--devices", "cuda:0", "--mtp", "off", on=on), files("dense")
    )
    tight = host(made.stages[0].bytes + GIB // 4)
    again = plan(files("dense"), "--plan", path, on=tight)
    assert again.fits and again.speculation and not again.mtp
    assert any("not loaded, since it does not fit" in each for each in again.warnings)


def test_a_head_may_have_a_file_of_its_own(tmp_path):
    model, head = written(tmp_path / "model.gguf", ling_tiny()), head_file(tmp_path / "mtp-b.gguf", LING)
    head_file(tmp_path / "mtp-a.gguf", DENSE)
    assert not plan(model).mtp
    for flags in (["-md", head], ["-md", head, "--spec-type", "draft-mtp"], ["--mtp", "on"]):
        assert plan(model, *flags).mtp.file == str(head) and not plan(model, *flags).draft
    with pytest.raises(InputError, match="--mtp off leaves unused"):
        plan(model, "-md", head, "--mtp", "off")
    with pytest.raises(InputError, match=r"only an MTP head.*--draft"):
        plan(open_gguf(head))


@pytest.mark.parametrize(
    ("model", "shape", "keys", "cause"),
    [
        ("headless", DENSE, {}, "general.architecture is 'qwen35', and the model's 'bailingmoe3'"),
        ("headless", LING, {"expert_count": 64}, "expert_count is 64, and the model's 128"),
        ("dense", DENSE, {"embedding_length": 1024}, "embedding_length is 1024"),
    ],
)
def test_the_head_of_another_model_is_refused_by_name(files, tmp_path, model, shape, keys, cause):
    with pytest.raises(
        InputError, match=rf"mtp-x.gguf is the MTP head of another model than .*model.gguf: .*{cause}"
    ):
        plan(files(model), "-md", head_file(tmp_path / "mtp-x.gguf", shape, **keys))


def test_a_head_must_follow_the_model_s_last_layer_and_share_its_tokens(tmp_path):
    head = head_file(tmp_path / "mtp-x.gguf", DENSE)
    keys = {"block_count": 8, "nextn_predict_layers": 0}
    short = written(
        tmp_path / "short.gguf", DENSE, lambda name: "blk" not in name or int(name.split(".")[1]) < 8, **keys
    )
    with pytest.raises(InputError, match="does not follow the model's 8 layers"):
        plan(short, "-md", head)
    fewer = [replace(each, shape=(999, 2560)) if each.shape[0] == 248_320 else each for each in DENSE.tensors]
    with pytest.raises(InputError, match="it has 248,320 tokens, and the model 999"):
        plan(written(tmp_path / "fewer.gguf", replace(DENSE, tensors=fewer)), "-md", head)


@pytest.mark.parametrize(
    ("lacks", "flags", "warning"),
    [
        ("blk.32.", "", None),
        ("blk.32.", "--mtp on", "has no MTP head"),
        ("blk.32.ffn_up", "", "lacks the tensor blk.32.ffn_up"),
    ],
)
def test_a_file_that_declares_a_head_and_lacks_it_runs_without(tmp_path, lacks, flags, warning):
    made = plan(written(tmp_path / "m.gguf", DENSE, lambda name: not name.startswith(lacks)), *flags.split())
    assert made.fits and made.speculation and not made.mtp and made.stages[-1].layers[1] == 31
    assert [warning in each for each in made.warnings if "MTP" in each] == [True] * bool(warning)
