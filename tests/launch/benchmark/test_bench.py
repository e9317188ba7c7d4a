import csv
import json
from itertools import pairwise

import numpy as np
import pytest

from launch.benchmark.figures import MeasuredRun, PipelineFacts, summarize
from launch.benchmark.sweep import Case
from launch.benchmark.throughput import Run
from launch.benchmark.trace import Trace
from pipe.native.loader import load_kernels
from pipe.protocol.messages import BatchTiming, StageTimes
from tests.support.models.random_weights import random_moe

QUICK = ("--runtime", "local", "-c", "512", "-r", "2")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(random_moe(tmp_path_factory.mktemp("bench") / "a $b_^$ model.gguf").path)


@pytest.fixture
def bench(model, pipe, monkeypatch):
    monkeypatch.setattr("launch.benchmark.bandwidth.READ_BYTES", 1 << 20)

    def run(*flags, status=0):
        printed = pipe("bench", model, *flags)
        assert printed.status == status, printed.err
        return printed.err if status else json.loads(printed.out) if "--json" in flags else printed.out

    return run


def test_a_sweep_over_stages_writes_the_same_rows_everywhere(bench, tmp_path):
    flags = ("--devices", "cpu,cpu", "-p", "16,40", "-n", "4", "-np", "1, 3,", "-o", tmp_path / "out.json")
    report = bench(*QUICK, *flags, "--json")
    rows = report["results"]
    tests = [("prefill", 16, 1), ("prefill", 40, 1), ("decode", 4, 1), ("decode", 4, 3)]
    assert [(row["test"], row["tokens"], row["sequences"], row["stages"]) for row in rows] == [
        (*test, stages) for test in tests for stages in (1, 2)
    ]
    for one, two in zip(rows[::2], rows[1::2], strict=True):
        assert one["efficiency"] == 1
        assert two["efficiency"] == pytest.approx(two["tokens_per_second"] / one["tokens_per_second"] / 2)
    assert [0 < share <= 1 for share in rows[-1]["busy"]] == [True, True]
    assert min(rows[-1]["gb_per_second"] + rows[-1]["peak_gb_per_second"]) > 0
    assert json.loads((tmp_path / "out.json").read_text()) == report
    with (tmp_path / "out.csv").open(newline="") as sheet:
        speeds = [float(row["tokens_per_second"]) for row in csv.DictReader(sheet)]
    assert speeds == [row["tokens_per_second"] for row in rows]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_trace_shows_micro_batches_transfers_and_reads(bench, tmp_path):
    flags = ("--stages", "2", "-p", "40", "-n", "0", "-ub", "8", "--expert-cache", "400KiB")
    assert "400.0 KiB" in bench(*QUICK, *flags, "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    for track in ("stage 0", "stage 1", "into stage 1", "into the coordinator"):
        assert sum(tracks[span["tid"]].startswith(track) for span in spans) == 5
    assert sum(span["args"]["bytes"] for span in spans if tracks[span["tid"]] == "disk") > 400 << 10
    for lane in tracks:
        for earlier, later in pairwise(span for span in spans if span["tid"] == lane):
            assert earlier["ts"] + earlier["dur"] <= later["ts"] + 1e-3


def test_a_trace_moves_another_hosts_clock_into_place():
    trips = [BatchTiming(1.0, 1.5, 0, 1, [StageTimes(900.1, 900.1, 900.3, 0.2, 0, 0)])]
    trace = Trace()
    trace.add("test", MeasuredRun(Run(1.0, 2, [[1.5]]), trips), ["far"], [1])
    span = next(event for event in trace.to_json()["traceEvents"] if "busy_ms" in event["args"])
    assert (span["ts"], span["dur"]) == pytest.approx((0, 200_000), abs=1)


def test_a_simulation_says_so_and_goes_past_the_layers(bench):
    flags = ("--simulate", "--stages", "2,64", "-p", "0", "-n", "8", "-np", "64")
    assert bench(*flags).startswith("Simulation")
    report = bench(*flags, "--json")
    assert report["simulated"] and [len(row["busy"]) for row in report["results"]] == [2, 64]


def test_the_figures_of_a_scripted_run():
    def trip(sent, returned, prompt=0):
        return BatchTiming(
            sent, returned, prompt, int(not prompt), [StageTimes(sent, sent, returned, 0.5, 0.25, 0)]
        )

    sample = MeasuredRun(
        Run(10, 2, [[12, 13, 14, 16]]), [trip(10, 12, 2), trip(12, 13), trip(13, 14), trip(14, 16)]
    )
    row = summarize(Case(2, 3), PipelineFacts(8, None, lambda stage, trip: 1e9, [4e9]), [sample])
    assert (row.tokens_per_second, row.first_token_s, row.gap_p50_s) == (0.75, 2, 1)
    assert row.gap_p99_s == pytest.approx(1.98)
    assert (row.busy, row.pool_busy, row.gb_per_second, row.peak_gb_per_second) == ([0.375], 0.1875, [2], [4])


@pytest.mark.parametrize("streams", [1, 4])
def test_the_bandwidth_kernel_reads_every_word(streams):
    for word in (0, 17, 1023):
        words = np.zeros(1024, np.uint32)
        words[word] = 5
        assert load_kernels().read_through(words.view(np.uint8), streams) == 5


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-np 1,x", "-np must be a whole number from 1 to 1024, not x"),
        ("-p 8,,9", "not nothing"),
        ("-p 0 -n 0", "nothing to measure"),
        ("--stages 65 --simulate", "--stages must be"),
        ("--expert-cache 1GiB,much", "not a size"),
        ("--micro-batches 9", "hold at most 2"),
        ("--micro-batches 4 --simulate --stages 2,8", "hold at most 3"),
        ("-d 100 -np 2", "-d goes only with -np 1"),
        ("-p 600 -c 512", "needs a context of 601"),
        ("-o /nowhere/out", "not a folder"),
        ("--trace .", "never overwritten"),
        ("--simulate -n 1000000", "the limit is 5,000,000"),
        (
            f"-np {','.join(map(str, range(1, 41)))} --micro-batches {','.join(map(str, range(1, 41)))}",
            "the limit is 1000",
        ),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(bench, flags, cause):
    printed = bench(*flags.split(), status=2)
    assert cause in printed and "warming up" not in printed
