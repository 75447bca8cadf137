"""The package's logger, and how other people's text and errors get into it."""

import logging

from . import chains, interrupts

logger = logging.getLogger("retry_policy")


def printable(text: str) -> str:
    """Escape whatever could forge a log line or steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def log_callback_error(option: str, error: BaseException) -> None:
    """Say where the user's callback failed. The exception's text stays out, because it may hold a secret.

    An interrupt that struck inside the callback is raised again instead.
    """
    interrupts.do_not_swallow(error)
    trace = chains.traceback_of(error)
    while trace.tb_next is not None:
        trace = trace.tb_next
    place = printable(trace.tb_frame.f_code.co_filename)
    logger.error("%s raised %s at %s:%s", option, type(error).__name__, place, trace.tb_lineno)
