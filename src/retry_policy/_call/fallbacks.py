"""The built-in fallback."""

from typing import NoReturn

from .._errors import RetryPolicyError
from .._events import Failure


def raise_failure(failure: Failure) -> NoReturn:
    """A fallback that makes giving up loud.

    It raises the last error, or else a `RetryPolicyError` whose `result` is the last value.
    """
    raise error_for(failure)


def error_for(failure: Failure) -> BaseException:
    if failure.error is not None:
        return failure.error
    status = failure.attempts[-1].status if failure.attempts else None
    last = f"status {status}" if status else "a result that was not accepted"
    error = RetryPolicyError(f"{failure.name} gave up ({failure.reason}) with {last}", failure.retry_after)
    error.result = failure.result
    if status:
        vars(error)["response"] = failure.result  # so that outer policies judge the error as they would the response
    return error
