"""A shop on 127.0.0.1 that fails on cue, and a client for it. The other examples share them."""

import json
import threading
import time
import urllib.request
from collections import Counter
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Till(BaseHTTPRequestHandler):
    def do_POST(self):
        orders = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            trouble = self.server.trouble(orders)
            key = self.headers.get("Idempotency-Key")
            if trouble in (None, "lost reply") and (key is None or key not in self.server.keys):
                self.server.keys.add(key)
                self.server.booked.update(orders)
        if trouble == "lost reply":
            return
        self.send_response(int((trouble or "200")[:3]))
        if trouble == "429 seconds":
            self.send_header("Retry-After", "1")
        if trouble == "429 date":
            self.send_header("Retry-After", formatdate(time.time() + 1, usegmt=True))
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


class Shop(ThreadingHTTPServer):
    """Books orders, once for each idempotency key. `trouble(orders)` says what, if anything, goes wrong."""

    request_queue_size = 64

    def __init__(self, trouble):
        super().__init__(("127.0.0.1", 0), Till)
        self.url = f"http://127.0.0.1:{self.server_port}/orders"
        self.trouble = trouble
        self.lock, self.keys, self.booked = threading.Lock(), set(), Counter()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def audit(self, orders):
        doubled = sum(count > 1 for count in self.booked.values())
        return f"{len(self.booked)} booked, {doubled} doubled, {len(set(orders) - set(self.booked))} lost"


def post(url, orders, key):
    request = urllib.request.Request(url, json.dumps(orders).encode(), {"Idempotency-Key": key})
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10).close()
