"""The pytest plugin."""

from collections.abc import Iterator

import pytest

from ._clock import FakeClock


@pytest.fixture
def fake_clock() -> Iterator[FakeClock]:
    """A `FakeClock` that has taken over every policy for the length of the test."""
    with FakeClock() as clock:
        yield clock
