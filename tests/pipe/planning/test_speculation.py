"""What a plan sets aside for drafts."""

import pytest

from launch.cli.flags.settings import settings_from
from launch.cli.parser import parse_arguments
from pipe.errors import InputError
from pipe.planning.hardware.host import Host
from pipe.planning.planner import make_plan
from pipe.planning.saved import save_plan
from tests.support.hardware import host

HOST = Host(cores=8, free_bytes=16 << 30, instruction_set="avx2")


def plan(checkpoint, *flags, on=HOST):
    return make_plan(checkpoint, settings_from(parse_arguments(["plan", *map(str, flags)])), [on])


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ("", 16),
        ("-b 2", 2),
        ("--draft-max 2", 3),
        ("--spec-draft-n-min 19", 20),
        ("-ub 64", 16),
        ("--backend torch", None),
        ("--speculation off", None),
        ("--draft-max 0", None),
    ],
)
def test_the_rows_of_a_micro_batch_with_drafts(moe, flags, rows):
    made = plan(moe, "-np", 1, *flags.split())
    assert (made.speculation and made.speculation.rows) == rows
    assert made.capacity.head_rows == min(rows or 1, 16)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--draft-max 64", "--draft-max must be .* 0 to 63"),
        ("--draft-max 2 --draft-min 3", "--draft-min must be .* 0 to 2"),
        ("--draft-min 9 -ub 4", "does not fit a micro-batch"),
        ("-md x.gguf --speculation off", "leave unused"),
    ],
)
def test_bad_flags(moe, flags, cause):
    with pytest.raises(InputError, match=cause):
        plan(moe, *flags.split())


def test_a_draft_model_takes_memory_and_cores(moe):
    alone, drafted = plan(moe), plan(moe, "-md", moe.path)
    assert (
        drafted.bytes_on("cpu") - alone.bytes_on("cpu")
        == drafted.draft.memory.total
        > moe.path.stat().st_size
    )
    assert (alone.stages[0].threads, drafted.stages[0].threads, drafted.draft.threads) == (8, 6, 2)
    assert not plan(moe, "-md", moe.path, "--ram", f"{plan(moe, '--ram', '1B').bytes_on('cpu')}B").fits


def test_drafts_give_way_where_nothing_else_would_fit(shaped):
    model, flags = shaped("llama3-8b"), ("-np", 1, "-c", 256, "-ub", 16)
    least = plan(model, *flags, "--speculation", "off", "--ram", "1GiB").bytes_on("cpu")
    tight = plan(model, *flags, "--ram", f"{least // 1024 + 64}KiB")
    assert tight.fits and not tight.speculation


def test_on_a_gpu_a_given_micro_batch_size_keeps_drafts_from_changing_the_rounding(moe, tmp_path):
    on, path = host(8 << 30), tmp_path / "plan.json"
    save_plan(path, plan(moe, "--devices", "cuda:0", on=on), moe)
    for placement in (("--devices", "cuda:0"), ("--plan", path)):
        assert plan(moe, *placement, on=on).speculation
        assert not plan(moe, *placement, "-ub", 64, on=on).speculation
        assert plan(moe, *placement, "-ub", 64, "--speculation", "on", on=on).speculation


def test_recurrent_state_can_roll_back_under_a_saved_plan_too(shaped, tmp_path):
    ling, path = shaped("ling"), tmp_path / "plan.json"
    made = plan(ling)
    assert made.capacity.rollback_rows == 8
    for flags, rows in (
        ("--draft-max 2", 8),
        ("--draft-max 20", 21),
        ("--draft-max 63", 64),
        ("--draft-max 0", 0),
    ):
        assert plan(ling, *flags.split()).capacity.rollback_rows == rows
    save_plan(path, made, ling)
    assert plan(ling, "--plan", path).capacity == made.capacity
    assert plan(ling, "--plan", path, "-ub", 64).speculation
    assert not plan(ling, "--ram", "1GiB").speculation
    assert plan(ling, "--ram", "1GiB", "--speculation", "on").speculation


def test_a_saved_plan_that_has_no_room_for_drafts_goes_without(moe, tmp_path):
    made, path = plan(moe, "-np", 1, "--speculation", "off"), tmp_path / "plan.json"
    save_plan(path, made, moe)
    flags = "--plan", path, "--ram", f"{made.bytes_on('cpu')}B"
    assert plan(moe, *flags).fits
    assert not plan(moe, *flags, "--speculation", "on").fits
