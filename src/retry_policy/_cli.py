"""`python -m retry_policy pending ...`"""

import argparse
import dataclasses
import importlib
import json
import math
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, NoReturn

from . import _validate
from ._durable.queue import PendingQueue, queues
from ._durable.view import PendingCall, Replayed, Selection
from ._errors import RetryPolicyError, StoreError
from ._runtime.logs import printable
from ._storage.store import Store
from .stores import PostgresStore, RedisStore, SQLiteStore

_HEADINGS = {
    "id": "ID", "state": "STATE", "created_at": "CREATED", "not_before": "DUE", "in_doubt": "DOUBT",
    "replays": "REPLAYS", "function": "FUNCTION", "why": "(WHY)",
}  # fmt: skip


class _Parser(argparse.ArgumentParser):
    """Keeps URLs out of its error messages."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(re.sub(r"://[^\s']*", "://...", message)))  # a misplaced URL may hold a password


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="python -m retry_policy", description="Look after pending calls.")
    pending = parser.add_subparsers(required=True).add_parser("pending", help="calls that have not succeeded yet")
    commands = pending.add_subparsers(dest="command", required=True)
    for name, text in {
        "list": "list the records, oldest first",
        "show": "show records with their keys and arguments",
        "requeue": "make dead or parked calls due now",
        "drop": "delete calls for good",
        "replay": "send the calls that are due",
    }.items():
        command = commands.add_parser(name, help=text, description=text.capitalize() + ".")
        command.add_argument("--store", required=name != "replay", help="a SQLite file, or a PostgreSQL or Redis URL")
        command.add_argument("--prefix", default="retry_policy", help="the RedisStore's prefix")
        command.add_argument("--queue", metavar="NAME", help="the queue's name, if it has one")
        command.add_argument("--json", action="store_true", help="print JSON")
        if name == "replay":
            command.add_argument(
                "--import",
                dest="modules",
                metavar="MODULE",
                action="append",
                required=True,
                help="a module that defines the queue and its functions; may be repeated",
            )
            command.add_argument("--concurrency", metavar="N", type=int, default=1, help="send this many at once")
            command.add_argument("--every", metavar="SECONDS", type=float, help="keep replaying, with this pause")
        elif name != "list":
            command.add_argument("ids", metavar="ID", nargs="*" if name == "requeue" else "+")
        if name in ("list", "requeue"):
            command.add_argument("--reason", help="only calls with this reason")
            command.add_argument("--function", help="only calls of this function, as module:name or just name")
            doubt = "only calls that may have been applied, or only the others"
            command.add_argument("--in-doubt", action=argparse.BooleanOptionalAction, help=doubt)
    return parser


def main(argv: list[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        if options.command == "replay":
            _replay(options)
        else:
            with _open(options) as store:
                _manage(PendingQueue(store, name=options.queue or "default"), options)
    except (RetryPolicyError, ImportError, KeyError, ValueError) as error:
        print(f"error: {printable(str(error.args[0] if error.args else error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _open(options: argparse.Namespace) -> Store:
    if options.store.strip().lower().startswith("postgres") and "://" in options.store:
        return PostgresStore(options.store)
    if "://" in options.store and not options.store.startswith("sqlite://"):
        return RedisStore(options.store, prefix=options.prefix)
    store = SQLiteStore(options.store.removeprefix("sqlite:///"))
    if options.command != "replay" and not os.path.exists(store.address):
        # Not echoed: it may be a URL, mistyped, with its password.
        raise StoreError("--store names no file that exists, and is not a PostgreSQL or Redis URL")
    return store


def _manage(queue: PendingQueue, options: argparse.Namespace) -> None:
    chosen = {name: getattr(options, name, None) for name in ("reason", "function", "in_doubt")}
    selection = Selection(**chosen)
    if options.command == "list":
        return _list(filter(selection, queue), options.json)
    if bool(options.ids) != selection.is_everything:
        raise ValueError("give either ids, or any of --reason, --function, --in-doubt and --no-in-doubt")
    if not options.ids:
        count = queue.requeue(**chosen)
        return print(json.dumps({"requeued": count}) if options.json else f"requeued {count}")
    for id in options.ids:
        if options.command != "show":
            getattr(queue, options.command)(id)
            done = "requeued" if options.command == "requeue" else "dropped"
            print(json.dumps({done: id}) if options.json else f"{done} {printable(id)}")
        elif options.json:
            print(json.dumps(_fields(queue._get(id), secrets=True)))
        else:
            for name, value in _fields(queue._get(id), secrets=True).items():
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                print(f"{name + ':':12}{printable(text)}")
    return None


def _fields(call: PendingCall, secrets: bool) -> dict[str, Any]:
    fields = {field.name: getattr(call, field.name) for field in dataclasses.fields(call)}
    key, arguments = fields.pop("key"), fields.pop("_stored")
    for name in ("created_at", "not_before"):
        fields[name] = datetime.fromtimestamp(fields[name], UTC).isoformat(timespec="seconds") if fields[name] else None
    return fields | {"key": key, "arguments": arguments} if secrets else fields


def _list(calls: Iterable[PendingCall], as_json: bool) -> None:
    rows = (_fields(call, secrets=False) for call in calls)
    if as_json:
        return print(json.dumps(list(rows)))
    layout = "{id:24}  {state:7}  {created_at:25}  {not_before:25}  {in_doubt:5}  {replays:>7}  {function}  {why}"
    states: Counter[str] = Counter()
    for row in rows:
        if not states:
            print(layout.format(**_HEADINGS))
        states[row["state"]] += 1
        why = ": ".join(str(part) for part in (row["reason"], row["detail"]) if part)
        row |= {name: row[name] or "-" for name in ("created_at", "not_before")}
        row |= {"in_doubt": "yes" if row["in_doubt"] else "no", "why": why and f"({why})"}
        print(printable(layout.format(**row)))
    return print(", ".join(f"{count} {state}" for state, count in states.items()) or "no pending calls")


def _replay(options: argparse.Namespace) -> None:
    pause = None if options.every is None else _validate.period("--every", options.every)
    for module in options.modules:
        importlib.import_module(module.removesuffix(".py").replace(os.sep, "."))
    address = options.store and _open(options).address
    chosen = [
        queue
        for queue in queues
        if queue._senders
        and options.queue in (None, queue._records.name)
        and address in (None, queue._records.store.address)
    ]
    if not chosen:
        raise ValueError(
            "the imported modules decorate no function with a PendingQueue that matches --store and --queue"
        )
    while True:
        counts = Counter(dataclasses.asdict(Replayed()))
        for queue in chosen:
            try:
                counts.update(dataclasses.asdict(queue.replay(concurrency=options.concurrency)))
            except StoreError as error:
                if pause is None:
                    raise
                print(f"error: {printable(str(error))}", file=sys.stderr)
        if pause is None or counts.total():
            print(
                json.dumps(counts) if options.json else ", ".join(f"{n} {what}" for what, n in counts.items()),
                flush=True,
            )
        if pause is None:
            return
        for _ in range(slices := math.ceil(pause)):  # a signal just before a sleep is noticed only after it
            time.sleep(pause / slices)
