"""Finding the requests in a chain of errors, and the family that made each."""

from collections.abc import Iterator
from types import FrameType
from typing import Any

from .._runtime import chains
from . import clients, probe
from .clients import PLUMBING, UNKNOWN
from .family import Family
from .plain import ANY_PLAIN_CLIENT
from .request import Request, host_of
from .verdict import Verdict, Write

_NEAREST_FRAMES = 4  # in which an unknown SDK's response is looked for


def add_to(verdict: Verdict, request: Request, failure: Verdict) -> None:
    """Add a request to an attempt's verdict, given how that request failed."""
    effect = request.effect(failure)
    if request.is_write(failure):
        verdict.writes += (Write(effect, request.key, request.ignores_our_key, request.source),)
    if request.known_effect is not None and failure.transient and verdict.transient and not verdict.writes:
        verdict.effect = effect  # it was this request that made the attempt a transient failure
    else:
        verdict.effect = max(verdict.effect, effect)
    verdict.host = verdict.host or request.host
    verdict.in_a_service |= request.to_a_service


def answered_by(response: Any) -> Request:
    """The request behind a returned response."""
    family = clients.family_of(response)
    (family if family.makes_requests else ANY_PLAIN_CLIENT).describe_response(request := Request(response), response)
    return request


def went_through_a_client(error: BaseException) -> bool:
    trace = chains.traceback_of(error)
    while trace is not None and not clients.family_in(trace.tb_frame.f_globals.get("__name__")).makes_requests:
        trace = trace.tb_next
    return trace is not None


def was_caught_by_the_program(error: BaseException) -> bool:
    """An error that a client caught is part of that client's failure. One that the program caught is not."""
    trace = chains.traceback_of(error)
    return trace is not None and _author(trace.tb_frame) is UNKNOWN


def requests_in(chain: list[BaseException]) -> Iterator[tuple[BaseException, Request]]:
    """Each request that shows in a chain of errors, with the outermost error that its failure caused."""
    for errors in _split(chain):
        if (request := _request_behind(errors)) is not None:
            yield errors[0], request


def _author(frame: FrameType) -> Family:
    return clients.family_in(frame.f_globals.get("__name__"))


def _split(chain: list[BaseException]) -> list[list[BaseException]]:
    groups = [chain[:1]] if chain else []
    group_of = {id(link): groups[0] for link in chain[:1]}
    for link in chain:
        for earlier in (chains.cause_of(link), chains.context_of(link)):
            if id(earlier) not in group_of and id(earlier) in map(id, chain):
                group = group_of.get(id(link))
                if group is None or was_caught_by_the_program(earlier):
                    groups.append(group := [])
                group.append(earlier)
                group_of[id(earlier)] = group
    return groups


def _request_behind(errors: list[BaseException]) -> Request | None:
    frames: list[tuple[Family, FrameType]] = []
    makers: list[Family] = []  # the families that may have made it, likeliest first
    sources = []
    for error in errors:
        caller, known = UNKNOWN, len(frames)
        for frame in chains.frames(error):
            author = _author(frame)
            if author.makes_requests:
                frames.append((author, frame))
                # An SDK further out may only have called the program back, as a retry wrapper does.
                if author.is_plain and caller.makes_requests:
                    makers.append(caller)
            if author is not PLUMBING:
                caller = author
        if (family := clients.family_of(error)).makes_requests:
            makers.append(family)
        if family.makes_requests or len(frames) > known or _plain_response_of(error) is not None:
            sources.append(error)
    if not sources:
        return None

    if frames and (frames[-1][0].is_plain or frames[-1][0].is_service):
        makers.append(frames[-1][0])
    request = Request(sources[0])
    request.host = next(filter(None, map(host_of, errors)), None)
    maker = next((family for family in makers if not family.is_plain), makers[0] if makers else ANY_PLAIN_CLIENT)
    if makers or not frames:
        maker.describe(request, sources, frames)
    if maker.is_plain and not request.methods and (response := _plain_response_of(sources[0])) is not None:
        clients.family_of(response).describe_response(request, response)
    return request


def _plain_response_of(error: BaseException) -> Any:
    """An error of the program's own, or of an unknown SDK, may hold the response, or was raised on seeing it."""
    if type(error).__module__ == "builtins" and not vars(error):
        return None
    if clients.family_of(response := probe.get(error, "response")).is_plain:
        return response
    if (status := clients.family_of(error).status_of(error)) is None:
        return None
    for frame in list(chains.frames(error))[: -_NEAREST_FRAMES - 1 : -1]:
        for value in list(frame.f_locals.values()):
            for each in (value, probe.get(value, "__dict__", "response")):
                family = clients.family_of(each)
                if family.is_plain and each is not error and family.status_of(each) == status:
                    return each
    return None
