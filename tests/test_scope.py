"""Scopes and their links, as a unit. `call/test_nesting.py` has them at work."""

import math
import os
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from retry_policy import _scope, current_key, retry_policy, time_left
from retry_policy._scope import APPLIED, CLEAR, IN_DOUBT, UNFINISHED, Scope, enclosing, hear, read_key

CLOCK = SimpleNamespace(monotonic=lambda: 10)


def call(outer=None, key=None, deadline=math.inf, ledger=None, idempotent=None):
    link = [outer and outer.link, None]
    link[1] = scope = Scope(link, SimpleNamespace(ledger=ledger, idempotent=idempotent), None, (), {}, CLOCK, deadline)
    scope.key = key
    return scope


def nest(*keys):
    """Calls inside each other, outermost first."""
    scopes = [None]
    for key in keys:
        scopes.append(call(scopes[-1], key))
    return scopes[1:]


def test_the_worst_standing_counts_until_it_is_taken_back():
    scope = call()
    assert scope.worst_heard() is CLEAR
    for standing in (APPLIED, UNFINISHED, UNFINISHED, IN_DOUBT):
        hear([scope], standing)
    worst = []
    for standing in (UNFINISHED, UNFINISHED, IN_DOUBT, APPLIED):
        hear([scope], standing, -1)
        worst.append(scope.worst_heard())
    assert worst == [UNFINISHED, IN_DOUBT, APPLIED, CLEAR]


def test_taking_back_too_much_hides_no_later_call():
    hear([scope := call()], IN_DOUBT, -2)
    hear([scope], IN_DOUBT)
    assert scope.worst_heard() is IN_DOUBT


@pytest.mark.parametrize(
    ("middle", "passed_on"),
    [
        ({}, [APPLIED, IN_DOUBT, UNFINISHED]),
        ({"idempotent": False}, [APPLIED, IN_DOUBT, UNFINISHED]),
        ({"idempotent": True}, [IN_DOUBT, UNFINISHED]),
        ({"idempotent": True, "ledger": object()}, [IN_DOUBT, UNFINISHED]),
        ({"idempotent": False, "ledger": object()}, [UNFINISHED]),
    ],
)
@pytest.mark.parametrize("standing", [APPLIED, IN_DOUBT, UNFINISHED])
def test_what_a_call_in_between_passes_on(middle, passed_on, standing):
    between = call(outer := call(), **middle)
    hear(enclosing(between.link), standing)
    assert (between.worst_heard(), outer.worst_heard()) == (standing, standing if standing in passed_on else CLEAR)


def test_a_scope_is_made_once_and_not_after_its_call_has_ended():
    opener = Mock(**{"open_scope.return_value": (scope := call())})
    link = [None, opener, "an argument"]
    assert enclosing(link) == enclosing(link) == (scope,)
    opener.open_scope.assert_called_once()
    _scope.close(link)
    assert (link, _scope.scope_of(link), enclosing(link)) == ([], None, ())


def test_a_leftover_task_belongs_to_the_nearest_call_that_still_runs():
    outer, middle, inner = nest("outer", None, None)
    middle.close(), inner.close()
    assert [scope.is_live for scope in (outer, middle, inner)] == [True, False, False]
    assert (enclosing(inner.link), read_key(inner.link)) == ((outer,), "outer")
    assert inner.link[0] is outer.link  # so a chain of leftover tasks does not grow
    outer.close(), inner.close()
    assert inner.link == []


def test_a_call_that_ended_without_a_scope_had_no_key():
    link = [call(key="outer").link, Mock()]
    _scope.close(link)
    assert read_key(link) == "outer"


@pytest.mark.parametrize("keys", [("outer", "ended", None), ("outer", None, "ended")])
@pytest.mark.parametrize("order", [1, -1])
def test_a_task_left_over_from_a_keyed_call_gets_no_other_key(keys, order):
    outer, *ended = nest(*keys)
    for scope in ended[::order]:
        scope.close()
    assert enclosing(ended[-1].link) == (outer,)
    with pytest.raises(LookupError, match="outside a keyed call"):
        read_key(ended[-1].link)


def test_nor_one_whose_call_ends_while_it_looks():
    _, inner = nest("outer", "inner")
    scopes = enclosing(inner.link)
    inner.close()
    assert _scope.key_holder(scopes) is None


def test_a_key_counts_as_used_up_to_the_call_that_holds_it_and_for_one_attempt():
    scopes = nest("outer", "holder", None)
    assert read_key(scopes[-1].link) == "holder"
    assert [scope.key_used for scope in scopes] == [False, True, True]
    holder = scopes[1]
    holder.next_attempt()
    assert holder.key_used is False
    holder.inner_keys, holder.spent_streams = Mock(), Mock()
    holder.next_attempt()
    holder.inner_keys.next_attempt.assert_called_once()
    holder.spent_streams.next_attempt.assert_called_once()


def test_the_tightest_deadline_of_the_calls_that_still_run():
    outer = call(deadline=15)
    inner = call(call(outer), deadline=12)
    scopes = enclosing(inner.link)
    assert _scope.remaining(scopes) == 2
    inner.close()
    assert _scope.remaining(scopes) == 5


def test_time_left_is_never_negative(fake_clock):
    def late():
        fake_clock.sleep(3)
        return time_left(), time_left(at_most=5)

    assert retry_policy(max_time=1).call(late) == (0, 0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    holding, forked = threading.Event(), threading.Event()

    def hold():
        with _scope._lock:
            holding.set(), forked.wait(60)

    (thread := threading.Thread(target=hold)).start()
    holding.wait(60)
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if _scope._lock.acquire(blocking=False) else 1)
        finally:
            os._exit(2)
    forked.set(), thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_outside_any_call():
    assert (time_left(), time_left(at_most=5)) == (None, 5)
    with pytest.raises(TypeError, match=r"^at_most "):
        time_left(at_most="5")
    with pytest.raises(LookupError, match=r"^current_key\(\) was called outside a keyed call"):
        current_key()
