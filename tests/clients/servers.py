"""Real MySQL and MongoDB servers on loopback."""

import contextlib

from tests.support.redis_server import free_port
from tests.support.servers import folder, prepare, program, running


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
