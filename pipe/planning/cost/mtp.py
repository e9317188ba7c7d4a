"""This finds a model's MTP head, and gives its memory and its work."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from pipe.backends.backend import Footprint
from pipe.backends.cuda import costs
from pipe.backends.registry import footprint
from pipe.errors import InputError
from pipe.formats.checkpoint import Checkpoint
from pipe.formats.gguf.reader import open_gguf
from pipe.formats.locate import pinned_name
from pipe.formats.sources import HUB_SCHEME
from pipe.models.model import Model
from pipe.models.mtp import has_mtp_head, record_mtp
from pipe.planning.cost.estimate import TYPICAL_CONTEXT
from pipe.planning.cost.time import GpuSpeed, Speed, StageCost
from pipe.planning.cost.work import NO_EXPERTS, ExpertWork, Work
from pipe.planning.plan import MtpPlan
from pipe.program.batch import FULL, RECURRENT, Capacity
from pipe.program.ops import Embed, Experts
from pipe.program.program import Program
from pipe.protocol.sizes import MAX_CHAIN
from pipe.settings import Settings

_MOST_NEIGHBOURS = 16


class Mtp:
    """This is a head's program, with what the planner asks about it."""

    def __init__(self, model: Model, file: Checkpoint, settings: Settings, name: str = "") -> None:
        """Takes the `name` by which the user has given a file of its own."""
        self._vocabulary = min(settings.draft_vocab or model.vocab_size, model.vocab_size)
        self.program = record_mtp(model, file, self._vocabulary)
        name = pinned_name(name, file) if name else ""
        own_file = name if name.startswith(HUB_SCHEME) else str(file.path.absolute())
        self._file = None if file is model.checkpoint else own_file
        self.footprint = cache(self._footprint)
        self.filling = tuple(op for op in self.program.body.ops if not isinstance(op, Embed))
        assert self.program.head
        rest, types = (
            self.program.head.ops,
            Capacity(1, 1, 1, key_type=settings.key_type, value_type=settings.value_type),
        )
        self._work = Work.of(Program(replace(self.program.body, ops=self.filling + rest), None), types)
        self._experts = sum((ExpertWork.of(op) for op in rest if isinstance(op, Experts)), NO_EXPERTS)

    def plan(self, stage: Capacity, speed: Speed | GpuSpeed) -> MtpPlan:
        """Sizes it for the last stage. A chunk that it drafts after has one row more."""
        capacity = replace(
            stage,
            micro_batch_tokens=stage.micro_batch_tokens + stage.head_rows,
            frames=1,
            rollback_rows=stage.rollback_rows and stage.rollback_rows + MAX_CHAIN,
        )
        host_seconds = costs.MICRO_BATCH_SECONDS + costs.HEAD_SECONDS
        return MtpPlan(
            self._file,
            self._vocabulary,
            capacity,
            carried_group=RECURRENT if stage.rollback_rows else FULL,
            carried_rows=stage.rollback_rows + 1,
            draft_seconds=host_seconds
            + StageCost(speed, self._work, self._experts).seconds(1, 1, TYPICAL_CONTEXT),
        )

    def carried_bytes(self, plan: MtpPlan) -> int:
        """Returns what a block of the carried group holds of the model's hidden states."""
        return 4 * plan.carried_rows * (self.program.body.inputs[0].width + 1)

    def _footprint(self, backend: str, on_gpu: bool, plan: MtpPlan) -> Footprint:
        own, capacity = footprint(backend, self.program, plan.capacity), plan.capacity
        inputs = 4 * capacity.micro_batch_tokens * sum(value.width for value in self.program.body.inputs)
        carried = capacity.blocks(plan.carried_group) * self.carried_bytes(plan)
        return own + (Footprint(0, 0, 0, inputs + carried) if on_gpu else Footprint(0, carried, inputs))


def find_mtp(model: Model, settings: Settings) -> tuple[Mtp | None, tuple[str, ...]]:
    """Returns the head in a model's file or, on request, in one beside it. Without one, it may warn."""
    file, without = model.checkpoint, "so drafts come only from the context"
    if settings.mtp == "off" or settings.forbids_drafts:
        return None, ()
    if has_mtp_head(file) and (model.has_mtp or settings.mtp == "on"):
        try:
            return Mtp(model, file, settings), ()
        except InputError as error:
            return None, (f"the MTP head cannot be used, {without}: {error}",)
    if settings.mtp == "auto":
        return None, ()
    for path in _neighbours(file.path):
        with suppress(InputError):  # a folder may hold the heads of several models
            return Mtp(model, open_gguf(path), settings), ()
    return None, (
        f"{file.path} has no MTP head, and no mtp-*.gguf beside it fits, {without}. --draft can name one",
    )


def _neighbours(path: Path) -> list[Path]:
    return sorted(path.parent.glob("mtp-*.gguf"))[:_MOST_NEIGHBOURS]
