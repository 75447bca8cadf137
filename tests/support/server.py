"""A loopback server that fails on request.

The path is the script: `/503,drop,200` answers its first request with 503, drops the second, and so on. The last step
repeats. A step is a status, optionally with a Retry-After (`429+2`), one of the methods named `step_*`, or
whatever `Server.reply` has returned.
"""

import itertools
import json
import socket
import struct
import threading
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

ENVOY = "upstream connect error or disconnect/reset before headers. reset reason: "
BODIES = {
    "envoy": (503, ENVOY + "connection termination"),
    "overflow": (503, ENVOY + "overflow"),
    "quota": (429, {"error": {"type": "insufficient_quota", "code": "insufficient_quota", "message": "pay"}}),
    "inuse": (409, {"error": {"type": "idempotency_error", "code": "idempotency_key_in_use", "message": "wait"}}),
    "google403": (403, {"error": {"code": 403, "message": "slow", "errors": [{"reason": "userRateLimitExceeded"}]}}),
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def read_body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def respond(self):
        _, name, script, *_ = self.path.partition("?")[0].split("/")
        request = SimpleNamespace(method=self.command, body=self.read_body(), key=self.headers.get("Idempotency-Key"))
        request.headers = self.headers
        with self.server.lock:
            (seen := self.server.requests[name]).append(request)
            steps = script.split(",")
            step = steps[min(len(seen), len(steps)) - 1]
            if step in ("200", "drop", "reset", "stall", "truncate") and request.key not in self.server.keys:
                self.server.applied[name] += 1
                self.server.keys |= {request.key} - {None}
        status, _, hint = step.partition("+")
        if step in BODIES:
            self.answer(*BODIES[step])
        elif step in self.server.replies:
            self.answer(*self.server.replies[step])
        elif status.isdigit():
            body = (
                {"id": "1", "object": "list", "data": []}
                if status == "200"
                else {"error": {"message": "no", "code": status}}
            )
            self.answer(int(status), body, {"Retry-After": hint} if hint else {})
        else:
            getattr(self, f"step_{step}")()

    do_GET = do_POST = do_PUT = do_PATCH = respond

    def answer(self, status, body, headers=None, framing="length", missing=0):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        if framing == "length":
            self.send_header("Content-Length", str(len(data) + missing))
        elif framing == "chunked":
            self.send_header("Transfer-Encoding", "chunked")
            chunks = [data[:7], data[7:50_000], data[50_000:100_000], data[100_000:]]
            data = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*filter(None, chunks), b""])
        else:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(data)

    def step_drop(self):
        self.close_connection = True

    def step_reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.connection.close()

    def step_stall(self):
        self.connection.settimeout(20)
        self.rfile.read(1)  # until the client gives up
        self.close_connection = True

    def step_truncate(self):
        self.answer(200, {}, missing=100)
        self.close_connection = True

    def step_big(self):
        self.answer(503, "x" * 200_000)

    def step_again(self):
        self.answer(307, {}, {"Location": self.path})

    def step_moved(self):
        self.answer(303, {}, {"Location": self.path})

    def step_garbage(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nnot a header\r\n\r\n")
        self.close_connection = True

    def step_away(self):
        self.answer(303, {}, {"Location": self.server.refused})


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, tls=None, handler=Handler):
        super().__init__(("127.0.0.1", 0), handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.base = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.lock, self.names = threading.Lock(), itertools.count()
        self.requests, self.applied, self.keys = defaultdict(list), Counter(), set()
        self.replies = {}
        self.unlistening = socket.socket()  # holds a port that refuses
        self.unlistening.bind(("127.0.0.1", 0))
        self.refused = f"http://127.0.0.1:{self.unlistening.getsockname()[1]}/0/200"

    def url(self, script):
        return f"{self.base}/{next(self.names)}/{script}"

    def reply(self, status, body, headers=None, framing="length"):
        """A step for a script. The body is bytes or JSON, and ends by its "length", its "chunked" end or a "close"."""
        self.replies[step := f"reply{next(self.names)}"] = status, body, headers, framing
        return step

    def seen(self, url):
        return self.requests[url.split("/")[3]]

    def times_applied(self, url):
        return self.applied[url.split("/")[3]]

    def handle_error(self, request, address):
        pass  # clients hang up on purpose

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.unlistening.close()
        self.server_close()
