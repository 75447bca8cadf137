import asyncio
import csv
import functools
import gzip
import io
import itertools
import os
import sqlite3
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
import requests

from retry_policy import CircuitBreaker, failure_of, fixed, retry_policy
from retry_policy.testing import FakeResponse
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
    script = Script(TimeoutError, TimeoutError, "ours")
    with open(tmp_path / "rows", mode) as file:
        POLICY.call(lambda out: out.write(script()), file)
    assert (tmp_path / "rows").read_text() == "theirstheirsours"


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


@pytest.mark.parametrize("make", [io.BytesIO, tempfile.TemporaryFile, tempfile.SpooledTemporaryFile])
@pytest.mark.parametrize("position", [0, 4])
def test_writing_is_noticed_in_place_and_at_the_end(make, position):
    with make() as file:
        file.write(b"body")
        file.seek(position)
        if make is tempfile.TemporaryFile:
            os.utime(file.fileno(), (0, 0))  # a file's times may tick more slowly than this test runs
        assert reads(lambda out: out.write(b"ab"), file) == ([2], "spent_argument")
        assert file.tell() == position + 2


def test_text_buffers_are_uploads_or_outputs_too():
    assert reads(lambda body: body.read(), io.StringIO("text")) == (["text"] * 3, "max_tries")
    assert reads(lambda out: out.write("text"), io.StringIO()) == ([4], "spent_argument")


def test_a_function_may_go_to_the_start_of_a_buffer_by_itself():
    (buffer := io.BytesIO()).write(b"body")
    assert reads(lambda body: (body.tell(), body.seek(0), body.read(2)), buffer)[0] == [(4, 0, b"bo")] * 3


def test_an_output_that_cannot_be_watched_ends_the_retries(tmp_path):
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb") as out:
        assert reads(lambda out: out.write(b"x"), out)[1] == "spent_argument"
    with open(tmp_path / "deep", "wb") as out:
        assert reads(lambda options: options["out"].write(b"x"), {"out": out})[1] == "spent_argument"


def test_a_file_is_moved_only_once_the_retry_is_certain():
    file = io.BytesIO(b"body")
    caught(POLICY.replace(breaker=CircuitBreaker(1)).call, lambda body: body.read() and Script(TimeoutError)(), file)
    assert file.tell() == 4


def test_with_rewind_off_the_function_looks_after_its_streams():
    out, chunks = io.BytesIO(), iter([b"first ", b"second"])

    @POLICY.replace(rewind=False)
    def download(out, source):
        if out.write(next(source)) and out.tell() == 6:
            raise TimeoutError

    download(out, chunks)
    assert out.getvalue() == b"first second"
    note = caught(POLICY.call, lambda out: out.write(b"x") and Script(TimeoutError)(), out).__notes__[0]
    assert "rewind=False" in note and "seek and truncate, or resume" in note


@pytest.mark.parametrize("make", [lambda: itertools.cycle("ab"), itertools.count, lambda: itertools.repeat(1)])
def test_an_endless_iterator_is_never_spent(make):
    assert reads(next, make())[1] == reads(lambda deep: next(deep[0]), [make()])[1] == "max_tries"


class Uploader:
    def __init__(self, file):
        self.file, self.sent = file, []

    def upload(self, size=-1):
        file = self.file["f"] if isinstance(self.file, dict) else self.file
        self.sent.append(file.read(size))
        return FakeResponse(503)

    decorated = POLICY(upload)


class SlottedUploader:
    __slots__ = ("file", "sent", "unset")
    __init__, upload, decorated = Uploader.__init__, Uploader.upload, Uploader.decorated


@pytest.mark.parametrize("kind", [Uploader, SlottedUploader])
@pytest.mark.parametrize("held", [lambda file: file, lambda file: {"f": file}])
@pytest.mark.parametrize(
    "call",
    [
        lambda it: it.decorated(),
        lambda it: POLICY.call(it.upload),
        lambda it: POLICY.call(lambda all: all[0].upload(), [it]),
    ],
)
def test_a_file_in_an_attribute_that_is_left_at_its_end_stops_the_retries(kind, held, call):
    uploader = kind(held(io.BytesIO(b"body")))
    assert (call(uploader).status_code, uploader.sent) == (503, [b"body"])


@pytest.mark.parametrize(("contents", "size"), [(b"body", 0), (b"", -1)])
def test_one_that_is_untouched_or_empty_does_not(contents, size):
    (uploader := Uploader(io.BytesIO(contents))).decorated(size)
    assert len(uploader.sent) == 3


class Countdown:
    left = 2

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1


@pytest.mark.parametrize("make", [Countdown, lambda: csv.DictReader(["name", "value"])])
def test_an_iterator_of_any_class_is_spent(make):
    assert reads(lambda rows: list(rows), make())[1] == "spent_argument"


def test_but_a_mock_is_no_iterator():
    assert reads(lambda client: None, mock.MagicMock())[1] == "max_tries"


@pytest.mark.parametrize(
    "make",
    [lambda: gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(b"body" * 100))), lambda: (chunk for chunk in [b"body"])],
)
def test_other_things_in_an_attribute_that_have_been_used_up(make):
    assert reads(lambda holder: list(holder.body), SimpleNamespace(body=make()))[1] == "spent_argument"


def test_a_spooled_file_that_a_client_moves_to_disk_is_still_rewound(server):
    with tempfile.SpooledTemporaryFile() as file:
        file.write(b"body")
        file.seek(0)
        POLICY.call(requests.put, url := server.url("503,200"), file)
    assert [request.body for request in server.seen(url)] == [b"body"] * 2


def test_writing_is_noticed_even_if_the_position_is_put_back():
    assert reads(lambda out: (out.write(b"row"), out.seek(0)), io.BytesIO())[1] == "spent_argument"


def test_files_passed_to_a_method_by_position_are_rewound():
    class Client:
        def upload(self, files):
            got.append(files["f"].read())
            raise TimeoutError

    got, file = [], io.BytesIO(b"skip-body")
    file.seek(5)
    caught(POLICY.call, Client().upload, {"f": file})
    assert got == [b"body"] * 3


@pytest.mark.parametrize("make", [lambda: io.BytesIO(b"x"), lambda: (chunk for chunk in [b"x"])])
@pytest.mark.parametrize("inner_step", [TimeoutError, "ok"])
class TestAStreamThatOnlyAnInnerCallWasGiven:
    def sent(self, stream, inner_step):
        bodies = []
        upload = POLICY.replace(max_tries=1)(lambda body: bodies.append(b"".join(body)) or Script(inner_step)())
        error = caught(POLICY.call, lambda: upload(stream()) and Script(TimeoutError)())
        return bodies, error

    def test_is_not_sent_empty_by_the_outer_retry(self, make, inner_step):
        stream = make()
        bodies, error = self.sent(lambda: stream, inner_step)
        assert (bodies, failure_of(error).error is error, "used up a stream" in str(error)) == ([b"x"], True, True)

    def test_is_sent_again_if_it_is_made_again(self, make, inner_step):
        assert self.sent(make, inner_step)[0] == [b"x"] * 3


def test_an_outer_call_that_rewinds_may_send_a_file_in_parts_up_to_its_end():
    parts = []
    send_part = POLICY(lambda file: parts.append(file.read(1)) or parts[-1])

    def send_all(file):
        while send_part(file):
            pass
        raise TimeoutError

    caught(POLICY.call, send_all, io.BytesIO(b"ab"))
    assert parts == [b"a", b"b", b""] * 3


@pytest.mark.parametrize("holder", ["form", "multipart", "payload"])
def test_an_aiohttp_body_whose_file_it_has_closed(holder, server, tmp_path):
    import aiohttp

    @retry_policy(backoff=fixed(0))
    async def upload(session, url, body):
        async with session.post(url, data=body, raise_for_status=True):
            pass

    async def main(url, contents):
        form, multipart = aiohttp.FormData(), aiohttp.MultipartWriter()
        if holder == "form":
            form.add_field("file", contents, filename="file")
        elif holder == "multipart":
            multipart.append(contents)
        body = {"form": form, "multipart": multipart}[holder] if holder != "payload" else aiohttp.get_payload(contents)
        async with aiohttp.ClientSession() as session:
            await upload(session, url, body)

    (tmp_path / "file").write_bytes(b"contents")
    with (tmp_path / "file").open("rb") as file:
        error = caught(asyncio.run, main(server.url("429,200"), file))
    assert (error.status, failure_of(error).reason) == (429, "spent_argument")
    asyncio.run(main(url := server.url("429,200"), b"contents"))
    assert [b"contents" in request.body for request in server.seen(url)] == [True, True]


@pytest.mark.parametrize(
    "source",
    [
        "lambda: sent.append(file.read()) or fail()",
        "(lambda own: lambda: sent.append(own.read()) or fail())(file)",
        "lambda own=file: sent.append(own.read()) or fail()",
        "lambda *, own=file: sent.append(own.read()) or fail()",
    ],
    ids=["global", "closure", "default", "keyword default"],
)
@pytest.mark.parametrize("use", [POLICY.call, lambda fn: POLICY(fn)()], ids=["call", "decorator"])
def test_a_file_that_the_function_refers_to_is_not_sent_empty(source, use):
    upload = eval(source, {"file": io.BytesIO(b"data"), "sent": (sent := []), "fail": Script(TimeoutError)})
    assert (failure_of(caught(use, upload)).reason, sent) == ("spent_argument", [b"data"])


def test_a_function_that_seeks_its_own_file_or_has_not_read_it_is_retried():
    file, sent, script = io.BytesIO(b"data"), [], Script(TimeoutError, None, TimeoutError, None)
    POLICY.call(lambda: (script(), sent.append(file.read())))
    POLICY.call(lambda: (file.seek(0), sent.append(file.read()), script()))
    assert sent == [b"data"] * 3
