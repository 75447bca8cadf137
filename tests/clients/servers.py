"""Real database servers on loopback."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.redis_server import free_port


def program(name):
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip)(f"{name} is not installed")
    return path


@contextlib.contextmanager
def folder():
    with tempfile.TemporaryDirectory() as name:
        if as_user():
            shutil.chown(name, "nobody")
        yield Path(name)


def as_user():
    """PostgreSQL and MySQL refuse to run as root."""
    return {"user": "nobody"} if os.geteuid() == 0 else {}


def prepare(*command):
    subprocess.run(command, check=True, capture_output=True, cwd="/", **as_user())


@contextlib.contextmanager
def running(command, connect):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd="/", **quiet, **as_user()) as process:
        try:
            for _ in range(1200):
                with contextlib.suppress(Exception):
                    connect().close()
                    break
                assert process.poll() is None, f"{command[0]} has ended"
                time.sleep(0.05)
            yield
        finally:
            process.send_signal(3 if command[0].endswith("postgres") else 9)  # its workers must end with it


@contextlib.contextmanager
def postgres():
    import psycopg

    initdb, port = program("initdb"), free_port()
    with folder() as home:
        (home / "password").write_text("secret")
        prepare(initdb, "-D", home / "data", "-U", "app", "-A", "scram-sha-256", "--pwfile", home / "password", "-N")
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off", "deadlock_timeout=20ms"]
        command = [program("postgres"), "-D", home / "data", "-p", str(port), *(f"--{each}" for each in settings)]
        with running(command, lambda: psycopg.connect(f"postgresql://app:secret@127.0.0.1:{port}/postgres")):
            yield port


@contextlib.contextmanager
def mysql():
    import pymysql

    mysqld, port = program("mysqld"), free_port()
    with folder() as home:
        common = [mysqld, "--no-defaults", f"--datadir={home}/data"]
        prepare(*common, "--initialize-insecure")
        options = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={home}/socket", "--mysqlx=OFF"]
        with running([*common, *options], lambda: pymysql.connect(host="127.0.0.1", port=port, user="root")):
            yield port


@contextlib.contextmanager
def mongodb():
    """A replica set of one, as transactions need that."""
    import pymongo

    mongod, port = program("mongod"), free_port()

    def connect():
        client = pymongo.MongoClient("127.0.0.1", port, directConnection=True, serverSelectionTimeoutMS=200)
        with contextlib.suppress(pymongo.errors.OperationFailure):
            client.admin.command(
                "replSetInitiate", {"_id": "set", "members": [{"_id": 0, "host": f"127.0.0.1:{port}"}]}
            )
        assert client.admin.command("hello")["isWritablePrimary"] or client.close()
        return client

    with folder() as home:
        options = ["--bind_ip", "127.0.0.1", "--port", str(port), "--nounixsocket", "--replSet", "set"]
        with running([mongod, "--dbpath", home, *options, "--setParameter", "enableTestCommands=1"], connect):
            yield port


def eventually(find):
    for _ in range(1000):
        if found := find():
            return found
        time.sleep(0.01)
    raise AssertionError("it never came")
