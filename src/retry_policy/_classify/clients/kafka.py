"""kafka-python and confluent-kafka."""

from collections.abc import Sequence
from typing import Any

from .. import probe
from ..family import CUT_OFF, FINAL, UNSENT, ErrorKind, Frames
from ..services import Service

# librdkafka's names. It raises the first three for calls that have found no broker.
_BY_NAME = {
    **dict.fromkeys(
        ["_TRANSPORT", "_ALL_BROKERS_DOWN", "_RESOLVE", "NOT_LEADER_FOR_PARTITION", "NOT_ENOUGH_REPLICAS"], UNSENT
    ),
    **dict.fromkeys(["_MSG_TIMED_OUT", "_TIMED_OUT", "REQUEST_TIMED_OUT", "NOT_ENOUGH_REPLICAS_AFTER_APPEND"], CUT_OFF),
}


class Kafka(Service):
    """A message that timed out may still have been written."""

    packages = ("kafka", "cimpl", "confluent_kafka")
    client_classes = ("KafkaProducer", "Producer")
    errors = {
        CUT_OFF: "KafkaTimeoutError KafkaConnectionError RequestTimedOutError NetworkExceptionError "
        "NotEnoughReplicasAfterAppendError"
    }
    connecting = frozenset({"__init__", "_wait_on_metadata"})

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        inner: Any = error.args[0] if error.args else None
        if callable(probe.get(inner, "fatal")):
            return FINAL if inner.fatal() else _BY_NAME.get(inner.name(), CUT_OFF if inner.retriable() else FINAL)
        return by_class or (UNSENT if probe.get(error, "retriable") is True else FINAL)

    def is_read(self, errors: Sequence[BaseException], frames: Frames) -> bool:
        return any(frame.f_globals["__name__"].startswith("kafka.consumer") for _, frame in frames)
