import asyncio
import contextlib
import functools
import io
import itertools
import os
import sqlite3
import sys
import tempfile

import pytest
import requests

from retry_policy import failure_of, fixed, retry_policy
from tests.support.script import Script, caught

POLICY = retry_policy(max_tries=3, backoff=fixed(0))


def reads(read, *args, **kwargs):
    """What each attempt got, and why the attempts ended."""
    got = []

    @functools.wraps(read)
    def upload(*args, **kwargs):
        got.append(read(*args, **kwargs))
        raise TimeoutError

    return got, failure_of(caught(POLICY(upload), *args, **kwargs)).reason


@pytest.mark.parametrize(
    "make", [io.BytesIO, tempfile.TemporaryFile, tempfile.NamedTemporaryFile, tempfile.SpooledTemporaryFile]
)
def test_a_file_goes_back_to_where_it_stood(make):
    with make() as file:
        file.write(b"skip-body")
        for read, args, kwargs in [
            (lambda body: body.read(), [file], {}),
            (lambda body: body.read(), [], {"body": file}),
            (lambda **named: named["files"]["f"][1].read(), [], {"files": {"f": ("name", file)}}),
            (lambda files: files[0].read(), [[file]], {}),
        ]:
            file.seek(5)
            assert reads(read, *args, **kwargs) == ([b"body"] * 3, "max_tries")


def test_a_file_in_a_partial_or_an_async_call():
    got = []

    async def upload(body):
        got.append(body.read())
        raise TimeoutError

    caught(asyncio.run, POLICY(upload)(io.BytesIO(b"x")))
    caught(asyncio.run, POLICY(functools.partial(upload, io.BytesIO(b"x")))())
    caught(asyncio.run, POLICY.acall(functools.partial(upload, io.BytesIO(b"x"))))
    assert got == [b"x"] * 9


def test_a_real_multipart_upload(server):
    POLICY.call(requests.post, url := server.url("503,200"), files={"f": io.BytesIO(b"contents")})
    assert [b"contents" in request.body for request in server.seen(url)] == [True, True]


def test_a_frameworks_upload_object():
    import fastapi

    assert reads(lambda upload: upload.file.read(), fastapi.UploadFile(io.BytesIO(b"x")))[0] == [b"x"] * 3


class Reader:
    def read(self, size=-1):
        return b""


def pipe():
    reader, writer = os.pipe()
    os.close(writer)
    return open(reader, "rb")


def closing(file):
    with file:
        return file.read()


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda: (item for item in "ab"), list),
        (lambda: iter([1, 2]), next),
        (lambda: map(str, [1]), list),
        (lambda: itertools.chain("a"), list),
        (pipe, closing),
        (Reader, Reader.read),
        (lambda: io.BytesIO(b"x"), closing),
        (lambda: {"deep": [(io.BytesIO(b"x"),)]}, lambda body: body["deep"][0][0].read()),
        (lambda: [iter("ab")], lambda body: next(body[0])),
    ],
)
def test_a_spent_argument_ends_the_retries(make, read):
    got, reason = reads(lambda body: read(body), make())
    assert (len(got), reason) == (1, "spent_argument")


def test_the_note_says_what_to_do():
    assert "can't be rewound" in caught(POLICY.call, Script(TimeoutError), Reader()).__notes__[0]


@pytest.mark.parametrize(("items", "calls"), [(0, 3), (1, 1)])
def test_an_async_generator_is_spent_once_it_has_started(items, calls):
    async def chunks():
        yield b"a"
        yield b"b"

    async def upload(body):
        for _ in range(items):
            await anext(body)
        raise TimeoutError

    assert len(failure_of(caught(asyncio.run, POLICY(upload)(chunks()))).attempts) == calls


class Vault:
    def read(self, path): ...


def test_untouched_streams_clients_and_cursors_do_not():
    loop = []
    loop.append(loop)
    database = sqlite3.connect(":memory:")
    with requests.Session() as session:
        harmless = [
            (item for item in "ab"),
            iter([1]),
            [io.BytesIO(b"x")],
            Vault(),
            session,
            database.execute("SELECT 1"),
        ]
        for value in [*harmless, loop, [sys.__stdout__], range(3)]:
            assert reads(lambda value: None, value)[1] == "max_tries"
    database.close()


def test_a_streams_own_method_is_not_an_upload():
    class Socket(Reader):
        script = Script(TimeoutError, "ok")

        @POLICY
        def fetch(self):
            return self.script()

    assert Socket().fetch() == "ok"


@pytest.mark.parametrize("mode", ["wb", "w+b", "ab"])
def test_a_file_that_a_failed_attempt_wrote_to_is_left_as_it_is(mode, tmp_path):
    script = Script(TimeoutError, "ok")
    with open(tmp_path / "download", mode) as file:
        file.write(b"head-")
        error = caught(POLICY.call, lambda out: out.write(b"cut off") and script(), file)
    assert (failure_of(error).reason, (tmp_path / "download").read_bytes()) == ("spent_argument", b"head-cut off")


@pytest.mark.parametrize("mode", ["w", "w+", "a"])
def test_what_others_write_during_the_wait_is_kept(mode, tmp_path, fake_clock):
    fake_clock.sleep = lambda seconds: file.write("theirs")
    with open(tmp_path / "rows", mode) as file, contextlib.suppress(TimeoutError):
        POLICY.call(Script(TimeoutError, "ok"), file)
    assert (tmp_path / "rows").read_text() == "theirs"


def test_a_file_that_is_closed_during_the_wait(fake_clock):
    fake_clock.sleep = lambda seconds: file.close()
    error = caught(POLICY.call, Script(TimeoutError, "ok"), file := io.BytesIO(b"x"))
    assert (type(error), failure_of(error).reason) == (TimeoutError, "spent_argument")


def test_one_spent_argument_among_others_ends_the_retries_without_a_wait(fake_clock):
    def upload(files_by_name):
        files_by_name["first"].read(), files_by_name["third"].read()
        raise TimeoutError

    for spent in ("first", "second"):
        nested = {name: io.BytesIO(b"x" if name == spent == "first" else b"") for name in ("first", "second", "third")}
        nested["second"].write(b"x" * (spent == "second"))
        assert failure_of(caught(POLICY.call, upload, nested)).reason == "spent_argument"
    assert fake_clock.sleeps == []
