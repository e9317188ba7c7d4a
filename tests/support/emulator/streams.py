"""Queued work, which runs only when the host waits for it, or for something that waits for it."""

from collections import deque
from itertools import islice
from typing import NamedTuple

from pipe.backends.watchdog import unwatched


class Mark(NamedTuple):
    """All that a stream had been given at some moment. In another stream's queue, a wait for that."""

    stream: "LazyStream"
    count: int

    @property
    def is_reached(self):
        return self.stream.done >= self.count

    def reach(self, hasten):
        """With `hasten`, awaited work runs as early as it may, otherwise as late.

        The first shows a buffer overwritten too soon; the second, one read too soon.
        """
        stream = self.stream
        if hasten:
            for step in list(islice(stream.queue, max(0, self.count - stream.done))):
                if isinstance(step, Mark):
                    step.reach(hasten)
        while stream.done < self.count:
            step = stream.queue.popleft()
            stream.done += 1
            step.reach(hasten) if isinstance(step, Mark) else step()
            with unwatched():  # restarts the watchdog's count: a GPU would long be done with all of it
                pass


class LazyStream:
    def __init__(self):
        self.queue = deque()
        self.done = 0

    def mark(self):
        return Mark(self, self.done + len(self.queue))
