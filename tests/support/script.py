class Script:
    """A function that raises or returns each step in turn. The last step repeats."""

    def __init__(self, *steps):
        self.steps, self.calls = steps, 0

    def __call__(self, *args, **kwargs):
        step = self.steps[min(self.calls, len(self.steps) - 1)]
        self.calls += 1
        if isinstance(step, BaseException) or (isinstance(step, type) and issubclass(step, BaseException)):
            raise step
        return step


class StatusError(Exception):
    """An SDK's error, of no known class."""

    def __init__(self, status, headers=None):
        super().__init__(status)
        self.status_code, self.headers = status, headers or {}


def caught(fn, *args, **kwargs):
    try:
        fn(*args, **kwargs)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")
