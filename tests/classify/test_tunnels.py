"""Failures on the way to the server: a proxy's answer to CONNECT, and a corrupt TLS record."""

import asyncio
import os
import ssl
import urllib.request

import aiohttp
import httpx
import pytest
import requests
import trustme

from tests.support.outcomes import outcome
from tests.support.server import Handler, Server

TARGET = "https://127.0.0.1:9/"  # never reached, as the proxy opens no tunnel


def with_aiohttp(proxy, method):
    async def send():
        async with aiohttp.ClientSession() as session:
            await session.request(method, TARGET, proxy=proxy)

    asyncio.run(send())


def with_curl(proxy, method):
    pytest.importorskip("curl_cffi").request(method, TARGET, proxy=proxy)


def with_urllib(proxy, method):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({"https": proxy}))
    opener.open(urllib.request.Request(TARGET, method=method))


THROUGH_A_PROXY = {
    "aiohttp": with_aiohttp,
    "curl-cffi": with_curl,
    "httpx": lambda proxy, method: httpx.request(method, TARGET, proxy=proxy),
    "requests": lambda proxy, method: requests.request(method, TARGET, proxies={"https": proxy}),
    "urllib": with_urllib,
}


@pytest.mark.parametrize("client", THROUGH_A_PROXY)
@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize(("status", "expected"), [(502, "retried"), (503, "retried"), (403, "final"), (407, "final")])
def test_a_proxy_answers_connect(client, method, status, expected, monkeypatch):
    class Proxy(Handler):
        def do_CONNECT(self):
            self.answer(status, b"")

    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with Server(handler=Proxy) as proxy:
        assert outcome(THROUGH_A_PROXY[client], proxy.base, method, idempotent=False) == expected


@pytest.mark.parametrize("client", [requests, httpx])
@pytest.mark.parametrize(("method", "expected"), [("GET", "retried"), ("POST", "unsafe")])
def test_a_corrupt_tls_record(client, method, expected):
    class Corrupting(Handler):
        def step_corrupt(self):
            os.write(self.connection.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))

    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with Server(context, Corrupting) as server, authority.cert_pem.tempfile() as path:
        verify = path if client is requests else ssl.create_default_context(cafile=path)
        assert outcome(lambda: client.request(method, server.url("corrupt"), verify=verify)) == expected


def test_a_port_that_does_not_speak_tls_is_final():
    class Plain(Handler):
        def handle(self):
            self.request.recv(4096)
            self.request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            self.request.recv(4096)

    with Server(handler=Plain) as server:
        assert outcome(requests.get, server.base.replace("http:", "https:")) == "final"
        assert outcome(urllib.request.urlopen, server.base.replace("http:", "https:")) == "final"
