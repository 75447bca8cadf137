"""Each recipe, taken from the manual and run against the failures that it is for."""

import asyncio
import re
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest
import sqlalchemy
from sqlalchemy.orm import Session
from websockets.asyncio.server import serve

from retry_policy import CallParked, RetryPolicyError, add_listener, failure_of
from tests.support.script import caught
from tests.support.server import Handler, Server

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()


def recipe(title, **urls):
    """The names that a recipe defines. Each keyword replaces the example URL whose path starts with it."""
    code = re.search(rf"^## {title}.*?^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1]
    for path, url in urls.items():
        code = code.replace(f"https://api.example.com/{path}", url)
    exec(compile(code, title, "exec"), names := {"__name__": "recipe"})
    return SimpleNamespace(**names)


def test_concurrent_callers_share_one_new_token(server):
    callers = threading.Barrier(8, timeout=60)

    class Guarded(Handler):
        def do_GET(self):
            if self.headers["Authorization"] == "Bearer new":
                return self.answer(200, {})
            callers.wait()  # so that all have the old token
            return self.answer(401, {})

    token_url = server.url(server.reply(200, {"access_token": "new"}))
    get = recipe("Refresh a token", token=token_url).get
    with Server(handler=Guarded) as api, ThreadPoolExecutor(8) as pool:
        assert [response.status_code for response in pool.map(get, [api.base] * 8)] == [200] * 8
    assert len(server.seen(token_url)) == 1


def test_a_new_token_is_tried_once_and_other_failures_as_usual(server, fake_clock):
    token_url = server.url(server.reply(200, {"access_token": "new"}))
    assert recipe("Refresh a token", token=token_url).get(url := server.url("503,401")).status_code == 401
    assert (len(server.seen(url)), len(server.seen(token_url))) == (3, 1)


def test_a_session_is_rolled_back(tmp_path, fake_clock):
    other = sqlite3.connect(tmp_path / "db", isolation_level=None)
    other.executescript("create table stock (item, count); insert into stock values ('pen', 0); begin")
    other.execute("select * from stock").fetchall()  # a reader lets the update through, but not its commit
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db", connect_args={"timeout": 0})
    with Session(engine) as session, add_listener(on_attempt=lambda attempt: other.rollback()):
        recipe("Roll a session back").restock(session, "pen")
    assert (other.execute("select count from stock").fetchall(), len(fake_clock.sleeps)) == ([(1,)], 1)
    other.close(), engine.dispose()


def test_the_exception_is_logged_to_ones_own_logger(server, fake_clock, caplog):
    assert recipe("Log the exception").fetch(url := server.url("503,200"))
    (record,) = [record for record in caplog.records if record.name != "httpx"]
    assert (record.name, record.getMessage()) == ("shop", f"try 1 of {url} failed")
    assert record.exc_info[0] is httpx.HTTPStatusError


def test_failing_over(server, fake_clock):
    main, backup = server.url("503"), server.url("drop," + server.reply(200, {"rate": 1.5}))
    rate = recipe("Fail over", main=main, backup=backup).rate
    assert [rate("EUR") for _ in range(5)] == [1.5] * 5
    assert (len(server.seen(main)), len(server.seen(backup))) == (4, 6)


def test_a_websocket_reconnects_and_doubles_no_write(server, fake_clock):
    listen = recipe("Reconnect a websocket", bookings=(bookings := server.url("drop,200"))).listen
    connections, attempts = iter(range(12)), []

    async def main():
        finished = asyncio.Event()

        async def feed(socket):
            if (number := next(connections, None)) is None:
                finished.set()
                return await socket.wait_closed()
            fake_clock.advance(61 if number == 8 else 0)
            await socket.send(f"order-{number}")
            await socket.send(f"order-{number + 1}")  # the next connection sends this again
            return await socket.close(1011 if number % 2 else 1000)

        async with serve(feed, "127.0.0.1", 0) as feeds, httpx.AsyncClient() as client:
            task = asyncio.create_task(listen(client, f"ws://127.0.0.1:{feeds.sockets[0].getsockname()[1]}"))
            task.add_done_callback(lambda _: finished.set())
            await finished.wait()
            assert task.cancel()
            await asyncio.wait([task])

    with add_listener(on_attempt=attempts.append):
        asyncio.run(main())
    assert [attempt.number for attempt in attempts if attempt.name == "recipe.listen"] == [*range(1, 9), *range(1, 5)]
    assert (len(server.seen(bookings)), server.times_applied(bookings)) == (25, 13)


def test_polling(server, fake_clock):
    wait_for_job = recipe("Poll until ready").wait_for_job
    running, done = (server.reply(200, {"state": state}) for state in ("running", "done"))
    assert wait_for_job(server.url(f"{running},503,{running},{done}")) == {"state": "done"}
    error = caught(wait_for_job, server.url(running))
    assert (type(error), error.result, failure_of(error).reason) == (RetryPolicyError, {"state": "running"}, "max_time")


@pytest.mark.parametrize(("etags", "starts"), [("aaa", [0, 400, 800]), ("abbb", [0, 0, 400, 800])])
def test_a_download_resumes_unless_the_file_has_changed(etags, starts, tmp_path, fake_clock):
    files, sent = {"a": bytes(range(250)) * 4, "b": b"0123456789" * 100}, []

    class Ranges(Handler):
        def do_GET(self):
            etag = etags[len(sent)]
            start = int(self.headers["Range"][6:-1]) if self.headers["If-Range"] == etag else 0
            sent.append(start)
            rest = files[etag][start:]
            self.answer(206 if start else 200, rest[:400], {"ETag": etag}, missing=len(rest[400:]))
            self.close_connection = True

    with Server(handler=Ranges) as files_server:
        recipe("Resume a download").download(files_server.base, tmp_path / "file")
    assert ((tmp_path / "file").read_bytes(), sent) == (files[etags[-1]], starts)


def test_each_page_has_its_own_tries(server, fake_clock):
    url = None
    for items in ([5], [3, 4], [1, 2]):
        url = server.url("503,drop,429+1," + server.reply(200, {"items": items, "next": url}))
    assert list(recipe("Retry each page").all_items(url)) == [1, 2, 3, 4, 5]


def test_a_batch_resumes(server, fake_clock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = server.reply(200, {"choices": [{"message": {"content": "yes"}}], "usage": {"total_tokens": 9}})
    prompts = [f"row {number}" for number in range(12)]

    def run(script, model="small"):
        with openai.OpenAI(api_key="dummy", base_url=(url := server.url(script))) as client:
            return recipe("An LLM batch").answer_all(client, model, prompts), len(server.seen(url))

    run(f"{done},{done},{done},quota")
    assert run(f"500,drop,{done}") == (dict.fromkeys(prompts, "yes"), 2 + 9)
    assert (run(done)[1], run(done, "large")[1]) == (0, 12)


def test_a_checkout_outlasts_an_outage_of_its_last_step(server, fake_clock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    charges, mail = server.url("drop,200"), server.url("503," * 5 + "200")
    shop = recipe("A checkout", charges=charges, mail=mail)
    assert type(caught(shop.checkout, "A-17")) is CallParked
    assert shop.orders.replay().sent == 1
    shop.checkout("A-17")
    assert (server.times_applied(charges), server.times_applied(mail), len(shop.orders)) == (1, 1, 0)
