"""One stage on a GPU: what it takes at load, what it checks, and what it promises its caller."""

import time
from contextlib import closing

import numpy as np
import pytest

from pipe.backends.backend import (
    FINISHED,
    RESIDENT,
    NeedsGpu,
    NeedsPool,
    Storage,
    Streaming,
    forward,
)
from pipe.backends.cuda import loading
from pipe.backends.cuda import sizes as cuda_sizes
from pipe.backends.cuda.device.discovery import open_driver
from pipe.backends.cuda.device.driver import DriverError
from pipe.backends.cuda.device.pinning import Pins
from pipe.backends.cuda.jit.variants import STANDARD
from pipe.backends.cuda.selfcheck import at_load
from pipe.backends.cuda.upload import upload_weights
from pipe.backends.registry import footprint, open_backend
from pipe.engine import local
from pipe.engine.local import run_locally
from pipe.errors import PipelineError
from pipe.experts.cache import CacheOwner
from pipe.experts.page_map import PageMap
from pipe.formats.io.direct import ReadPolicy
from pipe.models.registry import load_model
from pipe.program.batch import FULL, Capacity, Chunk, StateCopy
from pipe.program.program import ALL_LAYERS
from pipe.program.rewrites import moe_layers, stage_program
from pipe.protocol.sizes import size_mailboxes
from pipe.settings.rope import RopeOverrides
from pipe.worker.stage import Stage
from tests.support.emulator.driver import EmulatedDriver
from tests.support.emulator.machine import EmulatedGpu
from tests.support.gpu.arrays import from_gpu
from tests.support.gpu.stages import CHUNK, TOLERANCE, distance, plan_on, whole_program
from tests.support.pipelines import PROMPT
from tests.support.pools import served_client, unserved_client

CAPACITY = Capacity(micro_batch_tokens=16, head_rows=2, kv_blocks=3, frames=2)


def open_on(gpu, program, storage=RESIDENT, name="cuda", on_loaded=lambda _: None):
    return closing(open_backend(name, program, CAPACITY, "cuda:7", 1, on_loaded, storage, gpu))


def chunk(first, last, block=0):
    return [Chunk(PROMPT[first:last], first, {FULL: [block]})]


@pytest.fixture
def pooled(models):
    """The first layer of granitemoe with its experts outside, and a Storage that streams from 4 tokens on."""
    whole = load_model(models["granitemoe"], RopeOverrides()).record(range(1))
    pages = PageMap([whole])
    with closing(CacheOwner(pages, pages.whole_bytes, ReadPolicy())) as owner:
        storage = Storage(ReadPolicy(), owner.cache, "off", Streaming(moe_layers(whole, [0]), {0: 4}, 4))
        yield stage_program(whole, {0: ()}, True, False), storage


def test_weights_arrive_whole_through_buffers_far_smaller_than_they_are(models, driver, monkeypatch):
    monkeypatch.setattr(cuda_sizes, "MOST_PIECE_BYTES", 4096)
    tensors, counted = list(models["granitemoe"].tensors.values()), []
    weights = upload_weights(driver, Pins(driver, print), tensors, ReadPolicy(), counted.append)
    stream = driver.new_stream()
    for tensor, buffer in weights.items():
        expected = np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset)
        np.testing.assert_array_equal(from_gpu(driver, stream, buffer, np.uint8)[: tensor.nbytes], expected)
    assert max(counted) <= 4096 and sum(counted) == sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_stage_takes_its_footprint_and_gives_it_back(models, emulated, drivers, pooled, streaming):
    program, storage = pooled if streaming else (whole_program(models["granitemoe"]), RESIDENT)
    planned, counted = footprint("cuda", program, CAPACITY, storage.streamed), []
    size = size_mailboxes(pooled[1].streamed[0], CAPACITY)
    with (
        open_on(emulated[1], program, storage, on_loaded=counted.append) as backend,
        unserved_client(size) as (client, _),
    ):
        (driver,) = drivers
        staging = sum(memory.nbytes for memory in driver.pinned.values())
        backend.connect(client)
        forward(backend, chunk(0, 6), [])
        assert driver.identity.uuid == emulated[1]
        assert (
            driver.identity.total_bytes - driver.memory.free_bytes
            == planned.total - cuda_sizes.driver_bytes(storage.streamed)
        )
        assert 0 < staging - (storage.cache.pages.whole_bytes if streaming else 0) < planned.on_host
    assert not driver.pinned and not driver.memory.allocations
    assert sum(counted) == sum(tensor.nbytes for tensor in program.tensors)


def test_the_embedding_table_is_on_the_gpu_only_as_a_head(models):
    for name, tied in (("llama", False), ("granitemoe", True)):
        table, program = models[name].tensors["token_embd.weight"], whole_program(models[name])
        assert (table in cuda_sizes.gpu_tensors(program, ())) == tied


@pytest.mark.parametrize("has_flags", [True, False])
def test_each_pause_names_the_layers_of_the_next_step(emulate, unchecked, pooled, has_flags):
    def pauses(count):
        steps, found = backend.steps(0, chunk(0, count), [], [outputs[:count]]), []
        try:
            while True:
                until, need = next(steps)
                found.append((until, type(need)))
                if isinstance(need, NeedsPool):
                    need.mailbox.await_reply()
        except StopIteration as end:
            assert np.shares_memory(end.value[0], outputs)
            return found

    (_, storage), outputs = pooled, np.zeros((CAPACITY.micro_batch_tokens, 64), np.float32)
    with (
        open_on(emulate(EmulatedGpu(has_flags=has_flags))[0], *pooled) as backend,
        served_client(storage.streamed, CAPACITY, storage.cache) as client,
    ):
        backend.connect(client)
        asking, streaming = pauses(3), pauses(4)
    first, last = (1, type(None)), (FINISHED, NeedsGpu)
    assert asking == (
        [(ALL_LAYERS, type(None)), last] if has_flags else [first, (ALL_LAYERS, NeedsPool), last]
    )
    assert streaming == [first, (ALL_LAYERS, NeedsGpu), last]


def test_a_copied_block_continues_as_the_original_does(models, gpus):
    with open_on(gpus[0], whole_program(models["llama"])) as backend:
        forward(backend, chunk(0, 9), [])
        backend.copy_state(StateCopy(FULL, 0, 2))
        original, copied, empty = (forward(backend, chunk(9, 10, block), [])[0].copy() for block in (0, 2, 1))
    np.testing.assert_array_equal(copied, original)
    assert not np.allclose(empty, original, atol=0.01)


def test_the_torch_back_end_also_finds_its_gpu_by_uuid(models, emulated):
    program = whole_program(models["llama"])
    with open_on(emulated[1], program, name="torch") as backend:
        assert np.isfinite(forward(backend, chunk(0, 2), [])[0]).all()
    with pytest.raises(DriverError, match="GPU-gone is not among the 2"):
        open_on("GPU-gone", program, name="torch")


def test_a_gpu_that_has_filled_since_planning_is_named(models, emulate, unchecked):
    with pytest.raises(PipelineError, match=r"stage 0 .*cuda:0 is out of memory: the stage needs"):
        run_locally(plan_on(models["llama"], emulate(50_000))).__enter__()


def test_a_gpu_that_is_nearly_full_after_loading_is_warned_of(models, emulate, unchecked, capsys):
    with open_on(*emulate(8 << 20), whole_program(models["llama"])):
        assert "are free after loading" in capsys.readouterr().err


class TestTheCheckAtLoad:
    @pytest.fixture
    def gpu(self, emulate):
        return emulate(1 << 30)[0]

    def edit_kernels(self, monkeypatch, edit):
        """The check then runs in this process."""
        monkeypatch.setattr(at_load, "examine_in_child", at_load.examine)
        monkeypatch.setattr(at_load, "open_driver", lambda gpu: EmulatedDriver(edit=edit))

    @pytest.mark.parametrize(
        ("damage", "words"),
        [("0.5f * rsqrtf(", "disagree with the torch back end"), ("no_such_function(", "do not compile")],
    )
    def test_bad_kernels_give_way_to_torch(self, models, gpu, drivers, monkeypatch, capsys, damage, words):
        def edit(name, text):
            return text.replace("rsqrtf(", damage) if name == "rowwise.cu" else text

        self.edit_kernels(monkeypatch, edit)
        checkpoint = models["granitemoe"]
        plan = plan_on(checkpoint, [gpu], experts="pool", stream_from=5, rows_on_demand=True)
        with run_locally(plan) as coordinator:
            assert not drivers[0].memory.allocations
            assert distance(coordinator, checkpoint) < TOLERANCE
        printed = capsys.readouterr().err
        assert words in printed and "WARNING: cuda:0: this stage runs on the torch back end" in printed

    def test_a_fallback_that_does_not_fit_says_so(self, models, gpu, emulate, monkeypatch):
        self.edit_kernels(monkeypatch, lambda name, text: "#error broken")
        with pytest.raises(MemoryError, match="the torch back end does not fit"):
            open_on(*emulate(8 << 20), whole_program(models["llama"]))

    def test_a_pass_is_remembered_for_its_gpu_driver_and_code(self, models, gpu, monkeypatch):
        def fail(trial):
            raise DriverError("wrong")

        with closing(open_driver(gpu)) as driver:
            trial = at_load.Trial(driver.identity, whole_program(models["llama"]), CAPACITY, STANDARD, ())
        monkeypatch.setattr(at_load, "examine_in_child", fail)
        with pytest.raises(DriverError):
            at_load.require_agreement(trial)
        examined = []
        monkeypatch.setattr(at_load, "examine_in_child", lambda trial: examined.append(trial) or {})
        trials = [
            trial,
            trial._replace(gpu=trial.gpu._replace(uuid="GPU-other")),
            trial._replace(gpu=trial.gpu._replace(driver_version=1)),
            trial._replace(program=whole_program(models["granitemoe"])),
        ]
        for each in trials * 2:
            at_load.require_agreement(each)
        monkeypatch.setattr(at_load, "_code_digest", lambda: "a later version")
        at_load.require_agreement(trial)
        assert examined == [*trials, trial]

    def test_a_gpu_that_shuts_the_child_out_is_checked_here(self, models, gpu, monkeypatch):
        with closing(open_driver(gpu)) as driver:
            trial = at_load.Trial(driver.identity, whole_program(models["llama"]), CAPACITY, STANDARD, ())
        examined = []
        monkeypatch.setattr(at_load, "examine", examined.append)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        at_load.examine_in_child(trial)
        assert examined == [trial]

    @pytest.mark.parametrize(
        ("ending", "kind", "words"),
        [
            ("import os; os.kill(os.getpid(), 9)", MemoryError, "out of memory .its process was killed"),
            ("raise MemoryError", MemoryError, "out of memory .no RAM is left"),
            ("import os; os.kill(os.getpid(), 11)", DriverError, "crashed: Segmentation fault"),
        ],
    )
    def test_a_lack_of_memory_is_not_blamed_on_the_kernels(
        self, gpu, monkeypatch, tmp_path, ending, kind, words
    ):
        (tmp_path / "torch.py").write_text(ending)
        monkeypatch.syspath_prepend(tmp_path)
        with closing(open_driver(gpu)) as driver, pytest.raises(kind, match=words):
            at_load.examine_in_child(at_load.Trial(driver.identity, None, CAPACITY, STANDARD, ()))

    @pytest.mark.parametrize("passes", [True, False])
    def test_it_runs_once_and_before_the_cache_takes_the_ram(self, models, gpu, monkeypatch, capsys, passes):
        def examine(trial):
            order.append("check")
            if not passes:
                raise DriverError("wrong")

        order, start_cache = [], local.start_cache
        monkeypatch.setattr(at_load, "examine_in_child", examine)
        monkeypatch.setattr(local, "start_cache", lambda *given: order.append("cache") or start_cache(*given))
        with run_locally(plan_on(models["granitemoe"], [gpu], experts="pool")):
            assert order == ["check"] * (1 if passes else 2) + ["cache"]  # the plain kernels get their turn
        assert (loading.FALLBACK in capsys.readouterr().err) != passes


def test_the_first_token_and_prompt_need_no_more_vram_than_loading_took(
    models, emulated, drivers, monkeypatch, capsys
):
    def full(*arguments):
        raise MemoryError

    checkpoint = models["granitemoe"]
    with run_locally(plan_on(checkpoint, emulated[:1], speculation="off")) as coordinator:
        for name in ("capture", "allocate"):
            monkeypatch.setattr(EmulatedDriver, name, full)
        assert distance(coordinator, checkpoint, [PROMPT[:CHUNK]]) < TOLERANCE
        assert drivers[0].calls["replay"] and "WARNING" not in capsys.readouterr().err


def test_a_stage_without_room_for_cublas_does_without_it(models, emulated, monkeypatch, capsys):
    def full(*arguments):
        raise MemoryError("cuBLAS: the GPU is out of memory")

    monkeypatch.setattr(EmulatedDriver, "matmul", full)
    monkeypatch.setattr(at_load, "choose_variant", lambda trial, _: trial.variant._replace(cublas_rows=33))
    with run_locally(plan_on(models["llama"], emulated[:1])) as coordinator:
        assert "cannot be used: cuBLAS: the GPU is out of memory" in capsys.readouterr().err
        assert distance(coordinator, models["llama"], [PROMPT[:CHUNK]], 1) < TOLERANCE


def test_a_stage_without_tensor_cores_says_so(models, emulate, unchecked, capsys):
    with open_on(*emulate(EmulatedGpu(arithmetic=(1e12, 50e12, 12e12))), whole_program(models["llama"])):
        assert "tensor cores are throttled, busy or missing (1.0 TFLOP/s)" in capsys.readouterr().err


def test_no_stage_closes_its_gpu_while_another_still_works(models, emulated, monkeypatch):
    def slow_to_stop(stage, *links):
        serve(stage, *links)
        time.sleep(0.2 * stage._index)
        order.append("stopped")

    order, serve, close = [], Stage.serve, Stage.close
    monkeypatch.setattr(Stage, "serve", slow_to_stop)
    monkeypatch.setattr(Stage, "close", lambda stage: order.append("closed") or close(stage))
    with run_locally(plan_on(models["llama"], emulated[:1] * 2)):
        pass
    assert order == ["stopped", "stopped", "closed", "closed"]
