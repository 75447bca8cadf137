import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from retry_policy import failure_of, fixed, retry_policy
from tests.support.script import caught

grpc = pytest.importorskip("grpc")
exceptions = pytest.importorskip("google.api_core.exceptions")


@pytest.fixture(scope="module")
def address():
    def fail(request, context):
        code, details, pushback = request.decode().split("|")
        context.set_trailing_metadata([("grpc-retry-pushback-ms", pushback)] if pushback else [])
        context.abort(grpc.StatusCode[code], details)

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
