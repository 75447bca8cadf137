import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from retry_policy import TRANSACTION_CONFLICT, Ledger, LedgerError, failure_of, fixed, key_from_args, retry_policy
from retry_policy.stores import MemoryStore
from tests.support.outcomes import outcome
from tests.support.script import caught

grpc = pytest.importorskip("grpc")
exceptions = pytest.importorskip("google.api_core.exceptions")


def retry_info():
    from google.rpc import error_details_pb2, status_pb2

    status = status_pb2.Status(code=8, message="slow")
    status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": 37, "nanos": 250_000_000}))
    return status.SerializeToString()


@pytest.fixture(scope="module")
def address():
    def fail(request, context):
        if request == b"large":
            return bytes(5 * 2**20)
        if request == b"delay":
            context.set_trailing_metadata([("grpc-status-details-bin", retry_info())])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "slow")
        code, details, pushback = request.decode().split("|")
        context.set_trailing_metadata([("grpc-retry-pushback-ms", pushback)] if pushback else [])
        return context.abort(grpc.StatusCode[code], details)

    server = grpc.server(ThreadPoolExecutor(1))
    handlers = {"Fail": grpc.unary_unary_rpc_method_handler(fail)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(0).wait()


def plain(address, script):
    with grpc.insecure_channel(address) as channel:
        channel.unary_unary("/Test/Fail")(script.encode())


def converted(address, script):
    raise exceptions.from_grpc_error(caught(plain, address, script))


def aio(address, script):
    async def main():
        async with grpc.aio.insecure_channel(address) as channel:
            await channel.unary_unary("/Test/Fail")(script.encode())

    asyncio.run(main())


@pytest.mark.parametrize("call", [plain, converted, aio])
@pytest.mark.parametrize(
    ("script", "waits"),
    [
        ("UNAVAILABLE||", [1]),
        ("DEADLINE_EXCEEDED||", [1]),
        ("INTERNAL||", [1]),
        ("RESOURCE_EXHAUSTED||2500", [2.5]),
        ("delay", [37.25]),
        ("ABORTED||", []),
        ("RESOURCE_EXHAUSTED|message larger than max|", []),
        ("UNAVAILABLE||-1", []),
        ("UNAVAILABLE|CERTIFICATE_VERIFY_FAILED|", []),
        ("INVALID_ARGUMENT||", []),
        ("UNIMPLEMENTED||", []),
        ("UNKNOWN||", []),
    ],
)
def test_codes(call, script, waits, address, fake_clock):
    caught(retry_policy(max_tries=2, backoff=fixed(1))(call), address, script)
    assert fake_clock.sleeps == waits


@pytest.mark.parametrize(("code", "reason"), [("UNAVAILABLE", "unsafe"), ("RESOURCE_EXHAUSTED", "max_tries")])
def test_unavailable_may_have_been_applied(code, reason, address, fake_clock):
    assert failure_of(caught(retry_policy(idempotent=False)(plain), address, f"{code}||")).reason == reason


@pytest.mark.parametrize("call", [plain, converted, aio])
def test_a_reply_that_is_too_large_is_no_refusal(call, address):
    once = retry_policy(ledger=Ledger(MemoryStore()), idempotency_key=key_from_args("script"))(call)
    assert "larger than max" in str(caught(once, address, "large"))
    assert type(caught(once, address, "large")) is LedgerError


@pytest.mark.parametrize("call", [plain, converted, aio])
def test_aborted_is_a_transaction_conflict(call, address):
    assert outcome(call, address, "ABORTED||", retry_on=TRANSACTION_CONFLICT, idempotent=False) == "retried"


def test_a_request_that_is_too_large_is_one(address):
    once = retry_policy(ledger=Ledger(MemoryStore()), idempotency_key=lambda call: "key")(plain)
    assert ["larger than max" in str(caught(once, address, "x" * 5 * 2**20)) for _ in range(2)] == [True, True]


def test_a_connection_that_was_never_made_is_not_applied(server, fake_clock):
    error = caught(retry_policy(idempotent=False)(plain), server.refused.split("/")[2], "")
    assert failure_of(error).reason == "max_tries"
