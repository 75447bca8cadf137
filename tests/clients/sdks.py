"""One request by each SDK, with its own retries off."""

import asyncio
import contextlib

from tests.support.clients import timeout

MESSAGES = [{"role": "user", "content": "hello"}]


def tornado(url, method="GET"):
    from tornado.httpclient import HTTPClient

    with contextlib.closing(HTTPClient()) as client:
        return client.fetch(url, method=method, body=b"" if method == "POST" else None, request_timeout=timeout(url))


def telegram(url, method="get_me", *args):
    from telegram import Bot

    async def send():
        bot = Bot("1:dummy", base_url=url + "/")
        try:
            return await getattr(bot, method)(*args, read_timeout=timeout(url))
        finally:
            await bot.request.shutdown()

    return asyncio.run(send())


def groq(url):
    from groq import Groq

    with Groq(api_key="dummy", base_url=url, max_retries=0, timeout=timeout(url)) as client:
        return client.chat.completions.create(model="m", messages=MESSAGES)


def mistral(url):
    from mistralai.client import Mistral

    with Mistral(api_key="dummy", server_url=url, timeout_ms=int(timeout(url) * 1000)) as client:
        return client.chat.complete(model="m", messages=MESSAGES)


def cohere(url):
    from cohere import ClientV2

    client = ClientV2(api_key="dummy", base_url=url, timeout=timeout(url))
    return client.chat(model="m", messages=MESSAGES, request_options={"max_retries": 0})


def huggingface(url):
    from huggingface_hub import InferenceClient

    return InferenceClient(base_url=url, api_key="dummy", timeout=timeout(url)).chat_completion(MESSAGES)


def litellm(url, route="anthropic", **options):
    import litellm

    litellm.suppress_debug_info = True
    options |= {"api_key": "dummy", "api_base": url, "timeout": timeout(url), "max_retries": 0, "max_tokens": 1}
    return litellm.completion(f"{route}/m", MESSAGES, **options)


def genai(url):
    from google.genai import Client

    with Client(api_key="dummy", http_options={"base_url": url, "timeout": int(timeout(url) * 1000)}) as client:
        return client.models.generate_content(model="m", contents="hello")


def elasticsearch(url, method="search"):
    from elasticsearch import Elasticsearch

    with Elasticsearch(url, max_retries=0, request_timeout=timeout(url)) as client:
        return client.search(index="i", size=1) if method == "search" else client.index(index="i", document={"a": 1})


def twilio(url, method="GET"):
    from twilio.http.http_client import TwilioHttpClient
    from twilio.rest import Client

    client = Client("AC1", "dummy", http_client=TwilioHttpClient(timeout=timeout(url)))
    client.api.base_url = url
    return client.messages("1").fetch() if method == "GET" else client.messages.create(to="1", from_="2", body="x")


def kubernetes(url, method="GET"):
    from kubernetes import client

    settings = client.Configuration(host=url)
    settings.retries = False
    api = client.CoreV1Api(client.ApiClient(settings))
    if method == "GET":
        return api.list_namespace(_request_timeout=(5, timeout(url)))
    return api.create_namespace({"metadata": {"generateName": "n"}}, _request_timeout=(5, timeout(url)))


def docker(url, method="GET"):
    from docker import APIClient

    with APIClient("tcp://127.0.0.1:9", version="1.45", timeout=timeout(url)) as client:
        client.base_url = url
        return client.containers() if method == "GET" else client.create_container("image")


def sendgrid(url, method="GET"):
    from sendgrid import SendGridAPIClient

    client = SendGridAPIClient("dummy", host=url).client
    if method == "GET":
        return client.scopes.get(timeout=timeout(url))
    return client.mail.send.post(request_body={"a": 1}, timeout=timeout(url))


def aiobotocore(url, method="GET"):
    from aiobotocore.config import AioConfig
    from aiobotocore.session import get_session

    async def send():
        session, config = get_session(), AioConfig(retries={"total_max_attempts": 1}, read_timeout=timeout(url))
        session.set_credentials("dummy", "dummy")
        async with session.create_client("secretsmanager", "us-east-1", endpoint_url=url, config=config) as client:
            return await (client.list_secrets() if method == "GET" else client.create_secret(Name="name"))

    return asyncio.run(send())
