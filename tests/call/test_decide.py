"""The decision, as a unit."""

import dataclasses
import itertools
import typing

import pytest

from retry_policy._call.decide import Answer, Facts, decide, stop_for
from retry_policy._classify.verdict import FAILED, LOST, NOT_APPLIED, Effect
from retry_policy._events import Reason
from retry_policy._scope import APPLIED, IN_DOUBT, UNFINISHED, Standing

LIMITS = {
    "unauthorized": {"park_for": "unauthorized"},
    "quota_spent": {"quota_spent": True},
    "exhausted": {"inner_exhausted": True},
    "max_tries": {"tries_left": False},
    "max_retry_after": {"hint": 121, "max_retry_after": 120},
    "max_time": {"wait": 2, "time_left": 1},
    "spent_argument": {"spent_argument": True},
    "budget": {"veto": "budget"},
}


def outcome(**facts):
    action, reason, _ = decide(Facts(**facts))
    return reason if action == "stop" else action


@pytest.mark.parametrize(
    ("facts", "columns"),
    [
        ({"effect": NOT_APPLIED}, "retry retry retry"),
        ({"effect": FAILED}, "retry unsafe retry"),
        ({"effect": LOST}, "retry unsafe retry"),
        ({"effect": LOST, "key_problem": "no_key"}, "unsafe unsafe retry"),
        ({"effect": LOST, "key_problem": "new_key_each_time"}, "unsafe unsafe retry"),
        ({"inner": APPLIED}, "unsafe unsafe retry"),
        ({"inner": IN_DOUBT}, "unsafe unsafe unsafe"),
        ({"inner": UNFINISHED}, "unsafe unsafe unsafe"),
        ({"effect": LOST, "retryable": False}, "final final final"),
        ({"effect": NOT_APPLIED, "verify": Answer.NOT_ASKED}, "retry retry retry"),
        ({"effect": FAILED, "verify": Answer.NOT_ASKED}, "verify verify verify"),
        ({"inner": APPLIED, "verify": Answer.NOT_ASKED}, "verify verify retry"),
        ({"effect": LOST, "key_problem": "no_key", "verify": Answer.NO}, "retry retry retry"),
        ({"effect": LOST, "inner": UNFINISHED, "verify": Answer.NO}, "unsafe unsafe unsafe"),
        ({"effect": LOST, "verify": Answer.UNKNOWN}, "unverified unsafe unverified"),
        ({"effect": LOST, "verify": Answer.TOO_SOON, **LIMITS["max_time"]}, "max_time unsafe max_time"),
    ],
)
def test_the_table(facts, columns):
    assert [outcome(idempotent=idempotent, **facts) for idempotent in (None, False, True)] == columns.split()


def test_limits_apply_in_order_and_after_danger():
    facts = {}
    for reason, limit in reversed(LIMITS.items()):
        facts |= limit
        assert outcome(**facts) == reason
        assert outcome(**facts, inner=IN_DOUBT) == "unsafe"


@pytest.mark.parametrize(
    ("facts", "reason", "advice"),
    [
        ({"retryable": False}, "final", "not one to retry"),
        ({"retryable": False, "conflict": True}, "final", "retry_on=[TRANSIENT, TRANSACTION_CONFLICT]"),
        ({"retryable": False, "overruled": True}, "final", "retry_on=[TRANSIENT, 401]"),
        ({"effect": LOST, "key_problem": "no_key"}, "unsafe", "could double it; send an idempotency key"),
        ({"effect": LOST, "key_problem": "new_key_each_time"}, "unsafe", "pass the key as an argument"),
        ({"inner": APPLIED}, "unsafe", "has been applied; give that call idempotency_key="),
        ({"inner": IN_DOUBT}, "unsafe", "or may yet be; give that call idempotency_key="),
    ],
)
def test_a_stop_gives_the_advice_that_fits(facts, reason, advice):
    decision = decide(Facts(**facts))
    assert decision[:2] == ("stop", reason)
    assert advice in decision.why


def test_every_other_reason_has_its_words():
    assert all(stop_for(reason).why for reason in typing.get_args(Reason) if reason != "unsafe")


def test_the_default_facts_allow_a_retry_with_no_time_to_spare():
    assert decide(Facts(max_retry_after=0, time_left=0)) == ("retry", None, "")


def test_a_limit_that_is_just_met_allows_the_retry():
    assert outcome(hint=120, max_retry_after=120, wait=120, time_left=120) == "retry"


@pytest.mark.parametrize(
    ("facts", "action", "reason"),
    [
        ({"wait": 500, "max_retry_after": 120}, "verify", None),
        ({"wait": 120, "max_retry_after": 120, "tries_left": False}, "verify", "max_tries"),
        ({"wait": 500, "max_retry_after": 120, "tries_left": False}, "verify_at_once", "max_tries"),
        (LIMITS["max_time"], "verify_at_once", "max_time"),
    ],
)
def test_verify_waits_if_there_is_room(facts, action, reason):
    assert decide(Facts(effect=LOST, verify=Answer.NOT_ASKED, **facts))[:2] == (action, reason)


def test_every_stop_says_why_and_no_facts_are_changed():
    choices = (False, True), Effect, (None, False, True), (None, "no_key"), Standing, (None, *Answer)
    for values, limit in itertools.product(itertools.product(*choices), [{}, *LIMITS.values()]):
        decision = decide(facts := Facts(*values, **limit))
        assert dataclasses.astuple(facts) == dataclasses.astuple(Facts(*values, **limit))
        assert (decision.action == "stop") == bool(decision.why)
        assert decision.action != "retry" or not limit
