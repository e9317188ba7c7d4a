"""Virtual time makes the simulated speed of clocked GPUs the same on any machine.

It stands still while any thread works, and jumps ahead once all wait. So the host's work takes no time.
"""

import math
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

from launch.benchmark import throughput
from pipe.backends.cuda import loading
from pipe.backends.cuda.device.discovery import machine
from pipe.backends.cuda.selfcheck import at_load
from pipe.backends.cuda.upload import allocate_weights
from pipe.engine import dispatcher
from pipe.engine.local import run_locally
from pipe.transport.link import wait_for
from pipe.transport.ring import RingReceiver
from pipe.worker import interleaver
from tests.support.emulator.clock import ClockedDriver
from tests.support.emulator.driver import any_readable
from tests.support.emulator.dry import DryDriver

LOOK_SECONDS = 0.002  # for a message from a thread that is not counted, such as the test's own


class VirtualTime:
    def __init__(self):
        self.threads = 1  # that must all be waiting before time moves. Stages load one by one
        self._now, self._waits, self._changed = 0.0, {}, threading.Condition()

    def now(self):
        return self._now

    def sleep_until(self, moment, descriptors=()):
        self._wait(moment, descriptors)

    def between_polls(self):
        time.sleep(0)

    def wait_for(self, ends, block=True):
        if block:
            self._wait(math.inf, ends)
        return wait_for(ends, block=False)

    @contextmanager
    def counting_caller(self):
        """Counts one more thread, so that time stands still while it works."""
        with self._changed:
            self.threads += 1
        try:
            yield
        finally:
            with self._changed:
                self.threads -= 1

    def _wait(self, moment, ends):
        with self._changed:
            self._waits[threading.get_ident()] = moment, ends
            self._changed.notify_all()
            while not self._is_over(moment, ends):
                waits = self._waits.values()
                soonest = min(moment for moment, _ in waits)
                if (
                    len(waits) >= self.threads
                    and soonest < math.inf
                    and not any(self._is_over(*each) for each in waits)
                ):
                    self._now = soonest
                    self._changed.notify_all()
                else:
                    self._changed.wait(LOOK_SECONDS)
            del self._waits[threading.get_ident()]

    def _is_over(self, moment, ends):
        try:
            return moment <= self._now or any_readable(ends)
        except ValueError:  # it was closed
            return True


@contextmanager
def simulated(plan, monkeypatch, routes=None, seconds_per_miss=0):
    """Runs a plan for clocked GPUs, which load nothing. Yields its coordinator, and each stage's driver."""
    clock, drivers, receive = VirtualTime(), [], RingReceiver.receive

    def open_driver(uuid):
        dry = DryDriver(next(each for each in machine().identities() if each.uuid == uuid), routes=routes)
        speeds = machine().rates(dry), machine().arithmetic(dry)
        drivers.append(ClockedDriver(dry, *speeds, clock, seconds_per_miss=seconds_per_miss))
        return drivers[-1]

    def receive_in_time(receiver):
        clock._wait(math.inf, [receiver])
        return receive(receiver)

    with monkeypatch.context() as patch:
        patch.setattr(loading, "open_driver", open_driver)
        patch.setattr(
            loading, "upload_weights", lambda driver, _, tensors, *__: allocate_weights(driver, tensors)
        )
        patch.setattr(loading, "check_kernels", lambda *_: None)
        patch.setattr(loading, "flag_obstacle", lambda driver: None)  # it polls, so no time would pass
        patch.setattr(at_load, "require_agreement", lambda trial: None)
        patch.setattr(RingReceiver, "receive", receive_in_time)
        patch.setattr(interleaver, "wait_for", clock.wait_for)
        for module in (interleaver, dispatcher, throughput):
            patch.setattr(module, "time", SimpleNamespace(monotonic=clock.now, perf_counter=clock.now))
        with run_locally(plan) as coordinator:
            clock.threads = len(plan.stages) + 1  # a stage that waits for the pool counts as working
            # The first micro-batches are sent by the thread that submits.
            patch.setattr(coordinator, "submit", clock.counting_caller()(coordinator.submit))
            try:
                yield coordinator, drivers
            finally:
                clock.threads = 1
