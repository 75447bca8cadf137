import json
import os
import subprocess
import sys
import time

import pytest

from retry_policy import PendingQueue, StoreError
from retry_policy._cli import main
from retry_policy.stores import PostgresStore
from tests.support.shop import Shop

APP = """
import dataclasses, pathlib
from retry_policy import CallParked, PendingQueue, retry_policy
from retry_policy.stores import SQLiteStore

@dataclasses.dataclass
class Order:
    text: str

@retry_policy(max_tries=1, pending=PendingQueue(SQLiteStore("orders.db")))
async def send(order):
    if __name__ == "__main__":
        raise TimeoutError
    assert type(order) is Order
    with open("sent", "a") as sent:
        print(ascii(order.text), file=sent)

if __name__ == "__main__":
    import asyncio
    for text in ("one", "\\x1b[2J\\u202e\\x9b two"):
        try:
            asyncio.run(send(Order(text)))
        except CallParked as parked:
            print(parked.id)
"""


@pytest.fixture
def ids(tmp_path, monkeypatch):
    """Two calls, parked by a script that ran as __main__."""
    monkeypatch.chdir(tmp_path), monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "orders_app.py").write_text(APP)
    yield subprocess.run([sys.executable, "shop/orders_app.py"], capture_output=True, text=True).stdout.split()
    for name in ("shop", "shop.orders_app"):
        sys.modules.pop(name, None)


@pytest.fixture
def cli(capsys):
    def cli(*arguments, store="orders.db", status=0):
        assert main(["pending", *arguments, "--store", store]) == status
        return "".join(capsys.readouterr())

    return cli


def test_list_shows_no_secrets(ids, cli):
    header, first, _, total = cli("list").splitlines()
    assert header.split() == ["ID", "STATE", "CREATED", "DUE", "DOUBT", "REPLAYS", "FUNCTION", "(WHY)"]
    assert first.startswith(f"{ids[0]}  parked")
    assert (first.endswith("0  orders_app:send  (max_tries: TimeoutError)"), total) == (True, "2 parked")
    rows = json.loads(cli("list", "--json", store="sqlite:///orders.db"))
    assert [(row["id"], row["state"], "key" in row, "arguments" in row) for row in rows] == [
        (id, "parked", False, False) for id in ids
    ]
    assert cli("list", "--queue", "other") == "no pending calls\n"


def test_show_keeps_text_as_text(ids, cli):
    assert all(line.isprintable() for line in cli("show", ids[1]).splitlines())
    assert json.loads(cli("show", ids[0], "--json"))["arguments"]["order"]["v"] == [
        "orders_app:Order",
        {"text": "one"},
        {},
    ]


def test_selecting(ids, cli):
    assert cli("list", "--reason", "MAX_TRIES", "--function", "send", "--in-doubt").endswith("2 parked\n")
    assert cli("list", "--no-in-doubt") == "no pending calls\n"
    assert "either ids" in cli("requeue", status=1) and "either ids" in cli("requeue", ids[0], "--in-doubt", status=1)
    assert cli("requeue", "--function", "orders_app:send") == "requeued 2\n"
    assert cli("requeue", "--reason", "final", "--json") == '{"requeued": 0}\n'


def test_a_postgres_url(cli, postgres_server):
    with PostgresStore(url := postgres_server.empty_url()) as store:
        assert Shop(store, TimeoutError).park() in cli("list", store=url)


def test_requeue_and_drop(ids, cli):
    assert cli("requeue", *ids) == f"requeued {ids[0]}\nrequeued {ids[1]}\n"
    assert json.loads(cli("drop", ids[0], "--json")) == {"dropped": ids[0]}
    assert cli("show", ids[0], status=1) == f"error: no record has the id '{ids[0]}'\n"


@pytest.mark.parametrize(
    ("module", "path"), [("shop.orders_app", ""), ("shop/orders_app.py", ""), ("orders_app", "shop")]
)
def test_what_a_script_parked_replays_when_it_is_imported(ids, module, path, tmp_path):
    command = [sys.executable, "-m", "retry_policy", "pending", "replay", "--import", module]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
    assert (done.stdout, done.stderr) == ("2 sent, 0 parked, 0 dead, 0 skipped\n", "")
    assert (tmp_path / "sent").read_text().startswith("'one'\n")


def test_every_goes_on_through_store_errors_until_interrupted(ids, cli, monkeypatch):
    real, pauses, thread_sleep = PendingQueue.replay, [], time.sleep

    def sleep(seconds):
        if seconds != 0.9:
            return thread_sleep(seconds)
        if pauses.append(seconds) or len(pauses) == 3:
            raise KeyboardInterrupt
        return None

    def replay(queue, **options):
        if not pauses:
            raise StoreError("down")
        return real(queue, **options)

    monkeypatch.setattr(time, "sleep", sleep), monkeypatch.setattr(PendingQueue, "replay", replay)
    assert cli("replay", "--import", "shop.orders_app", status=1) == "error: down\n"
    output = cli("replay", "--import", "shop.orders_app", "--every", "0.9", "--json", status=130)
    assert output == '{"sent": 2, "parked": 0, "dead": 0, "skipped": 0}\nerror: down\n'


def test_mistakes(ids, cli, tmp_path, server):
    assert "no file that exists" in cli("list", store="typo.db", status=1)
    assert not (tmp_path / "typo.db").exists()
    assert "not a database" in cli("list", store="shop/orders_app.py", status=1)
    assert "No module named 'nope'" in cli("replay", "--import", "nope", status=1)
    assert "decorate no function" in cli("replay", "--import", "json", store="other.db", status=1)
    assert "--every must be" in cli("replay", "--import", "json", "--every", "0", status=1)
    address = server.refused.split("/")[2]
    assert "hunter2" not in cli("list", store=f"redis://:hunter2@{address}", status=1)


def test_a_misplaced_url_is_not_echoed(capsys):
    with pytest.raises(SystemExit):
        main(["pending", "list", "--store", "orders.db", "redis://:hunter2@host"])
    assert "unrecognized arguments: redis://...\n" in capsys.readouterr().err


def test_sigterm_stops_a_worker_as_ctrl_c_does(ids):
    command = [
        sys.executable,
        "-m",
        "retry_policy",
        "pending",
        "replay",
        "--import",
        "shop.orders_app",
        "--every",
        "60",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        assert worker.stdout.readline().startswith("2 sent")
        worker.terminate()
    assert worker.returncode == 130
