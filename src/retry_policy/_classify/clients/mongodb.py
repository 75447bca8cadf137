"""pymongo."""

from collections.abc import Sequence
from typing import Any

from .. import probe
from ..family import CUT_OFF, FINAL, UNSENT, ErrorKind, Frames, functions, variables
from ..request import Request
from ..services import Service
from ..verdict import LOST

_NOT_PRIMARY = (10107, 13435, 13436)
# Unreachable, timed out, shutting down or stepping down, each perhaps in the middle of the operation.
_INTERRUPTED = (6, 7, 89, 91, 189, 262, 9001, 11600, 11602)
_BATCHES = frozenset({"insert_many", "bulk_write"})  # sent in parts, of which the first may have been applied


class MongoDb(Service):
    """The server's labels say more than the class."""

    packages = ("pymongo",)
    client_classes = ("MongoClient", "AsyncMongoClient")
    errors = {
        CUT_OFF: "AutoReconnect",
        UNSENT: "ServerSelectionTimeoutError WaitQueueTimeoutError",
        FINAL: "PyMongoError",
    }
    connecting = frozenset()  # it may connect in order to retry what it has already sent
    reading = frozenset(
        {
            "_refresh",
            "find_one",
            "count_documents",
            "estimated_document_count",
            "distinct",
            "list_collections",
            "aggregate",
        }
    )

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        labels = probe.get(error, "_error_labels") or ()
        code = probe.get(error, "code") or probe.get(error, "details", "code")
        batch_was_cut_off = type(probe.get(error, "error")).__name__ in ("AutoReconnect", "NetworkTimeout")
        if batch_was_cut_off or "UnknownTransactionCommitResult" in labels:
            return CUT_OFF
        kind = UNSENT if code in _NOT_PRIMARY else CUT_OFF if code in _INTERRUPTED else by_class or FINAL
        return kind._replace(conflict="TransientTransactionError" in labels)

    def describe(self, request: Request, errors: Sequence[BaseException], frames: Frames) -> None:
        super().describe(request, errors, frames)
        in_batches = not _BATCHES.isdisjoint(functions(frames))
        if in_batches and any(probe.get(names, "full_result", "nInserted") for names in variables(frames, self)):
            request.known_effect = LOST

    def is_read(self, errors: Sequence[BaseException], frames: Frames) -> bool:
        stages = [stage for names in variables(frames, self) for stage in (names.get("pipeline") or ())[-1:]]
        return super().is_read(errors, frames) and not any("$out" in stage or "$merge" in stage for stage in stages)
