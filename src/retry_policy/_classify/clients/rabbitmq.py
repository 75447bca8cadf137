"""pika."""

from collections.abc import Sequence
from typing import Any

from .. import probe
from ..family import CUT_OFF, FINAL, UNSENT, ErrorKind, Frames, functions
from ..services import Service

_FORCED = 320  # the broker is shutting down, or an operator has closed the connection


class RabbitMq(Service):
    """Bad credentials are a subclass of its connection error."""

    packages = ("pika",)
    errors = {CUT_OFF: "StreamLostError AMQPHeartbeatTimeout ConnectionBlockedTimeout", FINAL: "AMQPError"}
    connecting = frozenset({"_create_connection"})
    reading = frozenset({"start_consuming", "consume", "process_data_events"})

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        name = type(error).__name__
        dropped_in_the_handshake = name == "IncompatibleProtocolError" and "StreamLostError" in str(error)
        if name in ("AMQPConnectionError", "AMQPConnectorStackTimeout") or dropped_in_the_handshake:
            return UNSENT
        return CUT_OFF if probe.get(error, "reply_code") == _FORCED else by_class

    def is_read(self, errors: Sequence[BaseException], frames: Frames) -> bool:
        return super().is_read(errors, frames) and "basic_publish" not in functions(frames)
