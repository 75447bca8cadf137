"""What a policy makes of a failure, in one word."""

from retry_policy import failure_of, fixed, retry_policy
from retry_policy.testing import FakeClock

BACKOFF = 0.125


def run(fn, *args, **options):
    """Make a call of at most two attempts. Returns why it stopped, or `None`, and its waits."""
    clock, failures = FakeClock(), []
    policy = retry_policy(max_tries=2, backoff=fixed(BACKOFF), clock=clock, on_give_up=failures.append)
    try:
        policy.replace(**options).call(fn, *args)
    except Exception as error:
        assert failure_of(error), error
    return (failures[0].reason if failures else None), clock.sleeps


def outcome(fn, *args, **options):
    """Either "retried", or the reason for which the first attempt was the last."""
    reason, waits = run(fn, *args, **options)
    return "retried" if waits else reason


def wait(fn, *args, **options):
    """The first wait, or else the reason for which there was none."""
    reason, waits = run(fn, *args, **options)
    return waits[0] if waits else reason
