import logging

import pytest

from retry_policy._call import decide
from retry_policy._durable import records
from retry_policy._durable.recorder import Recorder
from retry_policy._scope import Scope
from tests.simulation.invariants import check, check_on_workers, describe

BATCH = 250


@pytest.fixture(autouse=True)
def quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("first", range(0, 3000, BATCH))
def test_the_invariants_hold(first):
    for seed in range(first, first + BATCH):
        result = check(seed)
        assert not result.problems, describe(seed, result)


@pytest.mark.parametrize("first", range(0, 1500, BATCH))
def test_they_hold_on_several_workers(first):
    for seed in range(first, first + BATCH):
        result = check_on_workers(seed)
        assert not result.problems, describe(seed, result, on_workers=True)


async def carry_on(*args):
    return True


@pytest.mark.parametrize(
    ("owner", "name", "broken", "problem"),
    [
        (Recorder, "begin", carry_on, "applied twice"),
        (Recorder, "expect", carry_on, "applied twice"),
        (records, "in_doubt", lambda state, record: False, "applied twice"),
        (records, "in_doubt", lambda state, record: state == "abandoned", "still waiting"),
    ],
)
def test_the_workers_notice_a_record_that_is_badly_kept(owner, name, broken, problem, monkeypatch):
    monkeypatch.setattr(owner, name, broken)
    assert any(problem in found for seed in range(5000) for found in check_on_workers(seed).problems)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "problem"),
    [
        (decide, "danger_in", lambda facts: None, "applied twice"),
        (Scope, "passes_on", lambda scope, standing: False, "applied twice"),
        (decide, "_limit_met", lambda facts: "max_tries", "did not succeed"),
    ],
)
def test_it_notices_a_library_that_is_too_bold_or_too_timid(owner, name, broken, problem, monkeypatch):
    monkeypatch.setattr(owner, name, broken)
    assert any(problem in found for seed in range(1000) for found in check(seed).problems)
