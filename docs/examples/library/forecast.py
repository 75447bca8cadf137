"""A small library that ships a policy."""

from retry_policy import exponential, retry_policy

RETRY = retry_policy(name="forecast", max_tries=3, backoff=exponential(2, cap=30))


@RETRY
def temperature(get, city):
    """`get(path)` is the application's HTTP client."""
    return get(f"/temperature/{city}")
