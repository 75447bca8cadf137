"""Run with pytest. Nine minutes of waiting pass in no time."""

import app

from retry_policy.testing import FakeResponse


def test_the_librarys_own_policy(fake_clock):
    assert not app.is_reachable(lambda path: FakeResponse(503))
    assert len(fake_clock.sleeps) == 2


def test_the_applications_override(fake_clock):
    answers = [FakeResponse(503) for _ in range(9)] + [FakeResponse(200)]
    with app.set_up():
        assert app.is_reachable(lambda path: answers.pop(0))
    assert fake_clock.sleeps == [60] * 9
