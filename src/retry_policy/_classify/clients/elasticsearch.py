"""Elasticsearch's client."""

from collections.abc import Sequence

from ..family import Frames, variables
from ..plain import PlainClient
from ..request import Request

_READS = frozenset({"_search", "_msearch", "_count", "_mget", "_field_caps", "_explain", "_analyze", "_validate"})


class Elasticsearch(PlainClient):
    """It sends searches as POSTs."""

    packages = ("elasticsearch", "elastic_transport")
    client_classes = ("BaseClient",)
    header_paths = (("meta", "headers"),)

    def describe(self, request: Request, errors: Sequence[BaseException], frames: Frames) -> None:
        paths = [names["path"] for names in variables(frames, self) if isinstance(names.get("path"), str)]
        if not any(_READS.intersection(path.split("/")) and "/_doc" not in path for path in paths):
            super().describe(request, errors, frames)
