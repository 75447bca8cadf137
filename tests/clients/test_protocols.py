"""Brokers, SSH, DNS and websockets, with their real classes, and mocks that break in the usual places."""

import contextlib
import socket
import threading

import confluent_kafka
import dns.message
import dns.rcode
import dns.resolver
import kafka.errors
import paramiko
import pika
import pytest
from websockets.sync.client import connect
from websockets.sync.server import serve

from tests.support.outcomes import outcome
from tests.support.script import Script


@pytest.fixture
def hangs_up():
    """The port of a server that reads what it is first sent, and closes the connection."""

    def accept():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connection.recv(9999)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def confluent(name, **flags):
    return confluent_kafka.KafkaException(
        confluent_kafka.KafkaError(getattr(confluent_kafka.KafkaError, name), **flags)
    )


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (kafka.errors.NotLeaderForPartitionError(), "retried"),
        (kafka.errors.NotEnoughReplicasError(), "retried"),
        (kafka.errors.KafkaTimeoutError(), "unsafe"),
        (kafka.errors.KafkaConnectionError(), "unsafe"),
        (kafka.errors.RequestTimedOutError(), "unsafe"),
        (kafka.errors.NotEnoughReplicasAfterAppendError(), "unsafe"),
        (kafka.errors.MessageSizeTooLargeError(), "final"),
        (confluent("_MSG_TIMED_OUT"), "unsafe"),
        (confluent("_TRANSPORT", fatal=True), "final"),
        (confluent("MSG_SIZE_TOO_LARGE"), "final"),
        (pika.exceptions.StreamLostError(), "unsafe"),
        (pika.exceptions.AMQPHeartbeatTimeout(), "unsafe"),
        (pika.exceptions.ConnectionBlockedTimeout(), "unsafe"),
        (pika.exceptions.ConnectionClosedByBroker(320, "shutdown"), "unsafe"),
        (pika.exceptions.ProbableAuthenticationError(), "final"),
        (pika.exceptions.AuthenticationError("PLAIN"), "final"),
        (paramiko.AuthenticationException(), "final"),
        (paramiko.SSHException("Unknown server"), "final"),
    ],
    ids=repr,
)
def test_errors(error, expected):
    assert outcome(Script(error)) == expected
    assert outcome(Script(error), idempotent=True) == expected.replace("unsafe", "retried")


def test_no_kafka_broker(closed_port):
    producer = confluent_kafka.Producer({"bootstrap.servers": f"127.0.0.1:{closed_port}", "log_level": 0})
    assert outcome(lambda: producer.list_topics(timeout=0.1)) == "retried"


def rabbitmq(port):
    pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", port))


def ssh(port):
    with paramiko.SSHClient() as client:
        client.connect("127.0.0.1", port, "user", "dummy", allow_agent=False, look_for_keys=False)


def websocket(port):
    with connect(f"ws://127.0.0.1:{port}", proxy=None) as connection:
        connection.recv()


@pytest.mark.parametrize("call", [rabbitmq, ssh, websocket])
def test_no_connection_is_made(call, closed_port, hangs_up):
    assert outcome(call, closed_port) == outcome(call, hangs_up) == "retried"


@pytest.mark.parametrize(
    ("code", "expected"), [*[(code, "retried") for code in (1011, 1012, 1013, None)], (1008, "final"), (1000, "final")]
)
def test_a_websocket_is_closed(code, expected):
    def close(connection):
        connection.close(code) if code else connection.socket.shutdown(socket.SHUT_RDWR)

    with serve(close, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert outcome(websocket, server.socket.getsockname()[1]) == expected


@pytest.mark.parametrize(("status", "expected"), [(503, "retried"), (403, "final")])
def test_a_websocket_is_turned_away(status, expected, server):
    assert outcome(lambda: connect(server.url(status).replace("http", "ws"), proxy=None)) == expected


@pytest.mark.parametrize(
    ("code", "expected"), [(None, "retried"), ("SERVFAIL", "retried"), ("NXDOMAIN", "final"), ("NOERROR", "final")]
)
def test_dns(code, expected):
    def answer():
        for _ in range(2 if expected == "retried" else 1):
            question, address = listener.recvfrom(999)
            reply = dns.message.make_response(dns.message.from_wire(question))
            reply.set_rcode(dns.rcode.from_text(code))
            listener.sendto(reply.to_wire(), address)

    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        resolver = dns.resolver.Resolver(configure=False)
        resolver.port, resolver.nameservers = listener.getsockname()[1], ["127.0.0.1"]
        resolver.lifetime = 10 if code else 0.05
        threading.Thread(target=answer if code else None, daemon=True).start()
        assert outcome(resolver.resolve, "name.test.") == expected


def test_an_ssh_connection_ends_in_the_middle():
    near, far = socket.socketpair()
    with near, far:
        far.shutdown(socket.SHUT_WR)
        assert outcome(paramiko.Packetizer(near).read_all, 1) == "unsafe"
    lost = paramiko.AuthenticationException("Authentication failed: transport shut down or saw EOF")
    assert outcome(Script(lost)) == "retried"
