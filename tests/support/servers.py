"""Starting database servers on loopback."""

import contextlib
import glob
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.redis_server import free_port


def program(name):
    debians = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), "/usr/sbin"]
    if not (path := shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *debians]))):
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


class Postgres(contextlib.ExitStack):
    """A server with the user `app`, whose password is `secret`."""

    def __init__(self, *settings):
        super().__init__()
        self.port, self.settings, self.process, self.schemas = free_port(), settings, contextlib.ExitStack(), 0
        self.url = f"postgresql://app:secret@127.0.0.1:{self.port}/postgres"

    def __enter__(self):
        initdb = program("initdb")
        self.home = home = self.enter_context(folder())
        (home / "password").write_text("secret")
        prepare(initdb, "-D", home / "data", "-U", "app", "-A", "scram-sha-256", "--pwfile", home / "password", "-N")
        self.callback(self.kill)
        return self.start()

    def start(self):
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", *self.settings]
        command = [program("postgres"), "-D", self.home / "data", "-p", str(self.port), *(f"--{s}" for s in settings)]
        self.process.enter_context(running(command, self.connect))
        return self

    def kill(self):
        """As in a crash: it has to recover from its log."""
        self.process.close()

    def connect(self, url=None):
        import psycopg

        return psycopg.connect(url or self.url, autocommit=True)

    def empty_url(self):
        """One that leads to a new schema."""
        self.schemas += 1
        with self.connect() as db:
            db.execute(f"create schema test{self.schemas}")
        return f"{self.url}?options=-csearch_path%3Dtest{self.schemas}"

    def behind_pgbouncer(self):
        """The URL of a pooler in transaction mode, with fewer connections than its clients have."""
        pgbouncer, port, settings = program("pgbouncer"), free_port(), self.home / "pgbouncer.ini"
        (self.home / "users").write_text('"app" "secret"')
        lines = [
            *("[databases]", f"postgres = host=127.0.0.1 port={self.port}", "[pgbouncer]"),
            *("listen_addr = 127.0.0.1", f"listen_port = {port}", "unix_socket_dir ="),
            *("auth_type = plain", f"auth_file = {self.home / 'users'}", "server_login_retry = 0.1"),
            *("pool_mode = transaction", "default_pool_size = 3", "server_round_robin = 1"),
        ]
        settings.write_text("\n".join(lines))
        url = self.url.replace(f":{self.port}/", f":{port}/")
        self.enter_context(running([pgbouncer, settings], lambda: self.connect(url)))
        return url


def eventually(find):
    for _ in range(3000):
        if found := find():
            return found
        time.sleep(0.01)
    raise AssertionError("it never came")
