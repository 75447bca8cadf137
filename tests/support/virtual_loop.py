import asyncio
import selectors


class VirtualLoop(asyncio.SelectorEventLoop):
    """Skips its own waits, so that other libraries run on the same time as ours. It is a clock for policies too."""

    def __init__(self):
        self.now, loop = 0.0, self

        class Skipping(selectors.DefaultSelector):
            def select(self, timeout=None):
                loop.now += max(timeout, 1e-7)  # a timer that rounding left a hair short must still come due
                return []

        super().__init__(Skipping())

    def time(self):
        return self.now

    monotonic, asleep, sleep = time, staticmethod(asyncio.sleep), None.__eq__
