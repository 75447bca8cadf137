"""The services that need no more than the usual tests do: Redis, SQLite and mail. The rest are in `tests/clients`."""

import asyncio
import contextlib
import smtplib
import socketserver
import sqlite3
import threading
import uuid

import pytest
import redis
import redis.asyncio
from redis.backoff import NoBackoff
from redis.retry import Retry

from retry_policy import TRANSACTION_CONFLICT, TRANSIENT, Ledger, LedgerError, key_from_args, retry_policy
from retry_policy._classify.services import only_reads
from retry_policy.stores import MemoryStore
from tests.support.lossy_proxy import LossyProxy
from tests.support.outcomes import outcome
from tests.support.script import Script, caught


@pytest.fixture
def port(redis_url):
    return redis.connection.parse_url(redis_url)["port"]


def command(port, *words, **options):
    with redis.Redis("127.0.0.1", port, retry=Retry(NoBackoff(), 0), socket_timeout=1, **options) as client:
        return client.execute_command(*words)


def async_command(port, *words, **options):
    async def main():
        async with redis.asyncio.Redis(host="127.0.0.1", port=port, retry=None, socket_timeout=1, **options) as client:
            return await client.execute_command(*words)

    return asyncio.run(main())


@pytest.mark.parametrize("send", [command, async_command])
class TestRedis:
    def test_refused(self, send, server):
        assert outcome(send, server.unlistening.getsockname()[1], "INCR", "n") == "retried"

    def test_a_bad_password_and_a_bad_command(self, send, port):
        assert outcome(lambda: send(port, "PING", username="nobody", password="wrong")) == "final"
        assert outcome(send, port, "INCR") == "final"

    @pytest.mark.parametrize("hang", [False, True])
    def test_a_write_whose_reply_is_lost_is_not_doubled(self, send, hang, port):
        with LossyProxy(port, b"INCR", hang) as proxy:
            assert outcome(send, proxy.port, "INCR", key := uuid.uuid4().hex) == "unsafe"
        assert command(port, "GET", key) == b"1"

    def test_a_read_is_retried(self, send, port):
        with LossyProxy(port, b"the-key") as proxy:
            assert outcome(send, proxy.port, "get", "the-key") == "retried"


def test_a_write_that_redis_py_has_sent_before_it_was_refused(port):
    with LossyProxy(port, b"INCR") as proxy:
        client = redis.Redis("127.0.0.1", proxy.port, retry=Retry(NoBackoff(), 2))
        client.ping()
        proxy.close(proxy.listener)
        assert outcome(client.incr, uuid.uuid4().hex) == "unsafe"


def test_a_watched_key_that_changes_is_a_conflict(port):
    def add():
        with redis.Redis("127.0.0.1", port) as client, client.pipeline() as pipeline:
            pipeline.watch("watched")
            command(port, "INCR", "watched")
            pipeline.multi()
            pipeline.incr("watched").execute()

    assert (outcome(add), outcome(add, retry_on=TRANSACTION_CONFLICT)) == ("final", "retried")


def test_but_not_one_whose_reply_is_lost(port):
    def add(port):
        with redis.Redis("127.0.0.1", port, retry=Retry(NoBackoff(), 0)) as client, client.pipeline() as pipeline:
            pipeline.watch(key)
            pipeline.multi()
            pipeline.incr(key).execute()

    key = uuid.uuid4().hex
    with LossyProxy(port, b"EXEC") as proxy:
        assert outcome(add, proxy.port, retry_on=[TRANSIENT, TRANSACTION_CONFLICT]) == "unsafe"
    assert command(port, "GET", key) == b"1"


@pytest.mark.parametrize("name", ["BusyLoadingError", "MaxConnectionsError", "ReadOnlyError", "TryAgainError"])
def test_redis_says_later(name):
    assert outcome(Script(getattr(redis.exceptions, name)("no"))) == "retried"


def test_a_charge_is_not_repeated_because_its_record_failed(server):
    charges = []

    @retry_policy(ledger=Ledger(MemoryStore()), idempotency_key=key_from_args("order"))
    def charge(order):
        charges.append(order)
        command(server.unlistening.getsockname()[1], "SET", order, "paid")

    caught(charge, "order-1")
    assert (type(caught(charge, "order-1")), charges) == (LedgerError, ["order-1"])


def test_a_locked_sqlite_file(tmp_path):
    with contextlib.ExitStack() as stack:
        ours, theirs = (
            stack.enter_context(contextlib.closing(sqlite3.connect(tmp_path / "db", timeout=0))) for _ in "ab"
        )
        theirs.execute("begin exclusive")
        assert "TRANSACTION_CONFLICT" in caught(retry_policy().call, ours.execute, "begin immediate").__notes__[0]
        assert outcome(ours.execute, "begin immediate", retry_on=TRANSACTION_CONFLICT, idempotent=False) == "retried"
        assert outcome(ours.execute, "selec", retry_on=TRANSACTION_CONFLICT) == "final"


@pytest.mark.parametrize(
    ("at", "reply", "expected"),
    [
        (b"EHLO", None, "retried"),
        (b"MAIL", b"451", "retried"),
        (b"RCPT", b"450", "retried"),
        (b"RCPT", None, "retried"),
        (b".", b"451", "retried"),
        (b"RCPT", b"550", "final"),
        (b".", b"554", "final"),
        (b".", None, "unsafe"),
        (b"QUIT", b"421", "unsafe"),
    ],
)
def test_mail(at, reply, expected):
    class Smtp(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 hello\r\n")
            usual = {b"DATA": b"354", b"QUIT": b"221"}
            for word in (line.strip()[:4].upper() for line in self.rfile):
                if word == at and reply is None:
                    return
                if word != b"TEXT":
                    self.wfile.write((reply if word == at else usual.get(word, b"250")) + b" said\r\n")

    def send(port):
        with smtplib.SMTP("127.0.0.1", port, "localhost") as smtp:
            smtp.sendmail("a@example.com", "b@example.com", "text")

    with socketserver.TCPServer(("127.0.0.1", 0), Smtp) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert outcome(send, server.server_address[1]) == expected
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT 1",
        b"  select count(*) from t where a in (1, 2);",
        "/* insert */ select 'update t' from t -- delete",
        'select "insert" from t where id = %(id)s for update',
        "with a as (select 1) select * from a where b = $1",
        "show tables",
    ],
)
def test_statements_that_only_read(statement):
    assert only_reads(statement)


@pytest.mark.parametrize(
    "statement",
    [
        "",
        "commit",
        "insert into t select 1",
        "select 1; delete from t",
        "select * into copy from t",
        "select nextval('ids')",
        'select "charge"(1)',
        "select bank.count(1)",
        "with a as (update t set n = 1 returning n) select * from a",
        "select '\\'' ; delete from t; --'",
        "select 1 /*! ; delete from t */",
        "select " + "1," * 2**20,
    ],
    ids=lambda statement: statement[:40],
)
def test_statements_that_may_write(statement):
    assert not only_reads(statement)
