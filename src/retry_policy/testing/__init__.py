"""Test code that retries, without waiting."""

from ._clock import FakeClock
from ._doubles import FakeResponse, no_retries

__all__ = ["FakeClock", "FakeResponse", "no_retries"]
