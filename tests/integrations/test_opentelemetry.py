import logging
from types import SimpleNamespace

import botocore.exceptions
import httpx
import prometheus_client
import pytest
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

from retry_policy import CircuitBreaker, failure_of, fixed, retry_policy
from retry_policy.integrations.httpx import RetryTransport
from retry_policy.integrations.opentelemetry import instrument
from tests.support.script import Script, caught

SECRET = "hunter2"


@pytest.fixture
def telemetry(fake_clock):
    def points(name):
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        (metric,) = [metric for metric in scope.metrics if metric.name == f"retry_policy.{name}"]
        return [
            (dict(point.attributes), point.sum if hasattr(point, "sum") else point.value)
            for point in metric.data.data_points
        ]

    provider = MeterProvider([reader := InMemoryMetricReader(), PrometheusMetricReader()])
    instrument(provider)
    with instrument(provider), TracerProvider().get_tracer("test").start_as_current_span("job") as span:
        yield SimpleNamespace(points=points, span=span, reader=reader)
    provider.shutdown()


def test_metrics_and_events(telemetry, server):
    policy = retry_policy(name="shop", backoff=fixed(2), breaker=CircuitBreaker(2, name="b"))
    policy.call(httpx.get, server.url("503,200")), caught(policy.call, Script(TimeoutError))
    name, status = {"retry_policy.name": "shop"}, "http.response.status_code"
    assert telemetry.points("attempts") == [
        (name | {status: 503, "error.type": "503"}, 1),
        (name | {status: 200}, 1),
        (name | {"error.type": "TimeoutError"}, 1),
    ]
    assert telemetry.points("wait.duration") == [(name | {status: 503, "error.type": "503"}, 2)]
    assert telemetry.points("give_ups") == [(name | {"retry_policy.reason": "circuit_open"}, 1)]
    for _ in range(2):  # the state stays until it changes
        states = {labels["retry_policy.breaker.state"]: value for labels, value in telemetry.points("breaker.state")}
        assert states == {"closed": 0, "open": 1, "half_open": 0}
    events = telemetry.span.events
    assert [event.name for event in events] == [
        "retry_policy.retry",
        "retry_policy.breaker.change",
        "retry_policy.give_up",
    ]
    assert (events[0].attributes["server.address"], events[0].attributes["retry_policy.wait"]) == ("127.0.0.1", 2)
    assert b'retry_policy_attempts_total{error_type="503"' in prometheus_client.generate_latest()


def test_label_values_are_bounded(telemetry):
    for number in range(300):
        retry_policy(name=f"tenant-{number}").call(int)
    assert (len(points := telemetry.points("attempts")), points[-1]) == (201, ({"retry_policy.name": "_OTHER"}, 100))


def test_a_planted_secret_appears_nowhere(telemetry, server, caplog):
    caplog.set_level(logging.DEBUG, "retry_policy")
    policy = retry_policy(idempotency_key=lambda call: SECRET, labels=lambda call: call.arguments)
    url = f"{server.url('503,drop')}/{SECRET}?q={SECRET}".replace("//", f"//{SECRET}:{SECRET}@")
    with httpx.Client(transport=RetryTransport(policy), headers={"X-Token": SECRET}) as client:
        errors = [caught(client.post, url, content=SECRET), caught(policy.call, Script(TimeoutError(SECRET)), SECRET)]
    ours = [
        vars(record) | {"retry_labels": "the user's own choice"}
        for record in caplog.records
        if record.name == "retry_policy"
    ]
    emitted = [
        telemetry.span.to_json(),
        telemetry.reader.get_metrics_data().to_json(),
        ours,
        [e.__notes__ for e in errors],
    ]
    assert all(emitted)
    assert SECRET not in repr(emitted)


class Call:
    """What grpcio's errors, and those that Google's clients make from them, hold."""

    def code(self):
        return SimpleNamespace(name="UNAVAILABLE")

    def trailing_metadata(self):
        return ()

    details = staticmethod(str)


def test_an_error_goes_by_its_full_name_and_the_status_that_was_really_sent(telemetry, server):
    policy = retry_policy(name="shop", max_tries=1)
    throttle = {"Error": {"Code": "Throttling"}, "ResponseMetadata": {"HTTPStatusCode": 400}}
    rpc_error = type("RpcError", (Call, Exception), {"__module__": "grpc"})
    errors = [
        caught(policy.call, lambda: httpx.get(server.url("503")).raise_for_status()),
        caught(policy.call, Script(botocore.exceptions.ClientError(throttle, "GetItem"))),
        caught(policy.call, Script(rpc_error)),
    ]
    assert [failure_of(error).attempts[0].status for error in errors] == [503, 429, 503]
    name = {"retry_policy.name": "shop"}
    assert [labels for labels, _ in telemetry.points("attempts")] == [
        name | {"error.type": "httpx.HTTPStatusError", "http.response.status_code": 503},
        name | {"error.type": "botocore.exceptions.ClientError", "http.response.status_code": 400},
        name | {"error.type": "grpc.RpcError", "rpc.status_code": "UNAVAILABLE"},
    ]
