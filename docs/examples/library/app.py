"""An application that wants more patience from the library, and says so after importing it."""

import forecast

from retry_policy import configure, fixed


def set_up():
    return configure("forecast", max_tries=10, backoff=fixed(60))


def is_reachable(get):
    return forecast.temperature(get, "Oslo").status_code == 200
