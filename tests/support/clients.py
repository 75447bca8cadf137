"""One request by each real client, with its own retries off. Error statuses are raised where the client can."""

import asyncio
import functools
import urllib.request

TIMEOUT = 0.25  # only for scripts that stall


def timeout(url):
    return TIMEOUT if "stall" in url else 20


def with_requests(url, method="GET", headers=None, module="requests"):
    response = __import__(module).request(method, url, headers=headers, timeout=timeout(url))
    response.raise_for_status()
    return response


@functools.cache
def httpx_client(module):
    return __import__(module).Client(follow_redirects=True, headers={"Connection": "close"})


def with_httpx(url, method="GET", headers=None, module="httpx"):
    return httpx_client(module).request(method, url, headers=headers, timeout=timeout(url)).raise_for_status()


def with_async_httpx(url, method="GET", headers=None):
    import httpx

    async def send():
        async with httpx.AsyncClient(follow_redirects=True, timeout=timeout(url)) as client:
            return (await client.request(method, url, headers=headers)).raise_for_status()

    return asyncio.run(send())


def with_aiohttp(url, method="GET", headers=None):
    import aiohttp

    async def send():
        async with aiohttp.ClientSession(raise_for_status=True, timeout=aiohttp.ClientTimeout(timeout(url))) as session:
            session._retry_connection = False
            async with session.request(method, url, headers=headers) as response:
                return await response.read()

    return asyncio.run(send())


def with_urllib3(url, method="GET", headers=None):
    import urllib3

    once = urllib3.Retry(total=None, connect=False, read=False, other=0, redirect=3, respect_retry_after_header=False)
    with urllib3.PoolManager(retries=once if "away" in url or "moved" in url else False, timeout=timeout(url)) as pool:
        return pool.request(method, url, headers=headers)


def with_urllib(url, method="GET", headers=None):
    request = urllib.request.Request(url, method=method, headers=headers or {})
    with urllib.request.urlopen(request, timeout=timeout(url)) as response:
        return response.read()


def with_curl(url, method="GET", headers=None):
    import curl_cffi

    response = curl_cffi.request(method, url, headers=headers, timeout=timeout(url))
    response.raise_for_status()
    return response


def with_openai(url):
    import httpx2
    import openai

    http = httpx_client(httpx2.__name__)
    client = openai.OpenAI(api_key="dummy", base_url=url, max_retries=0, timeout=timeout(url), http_client=http)
    return client.embeddings.with_raw_response.create(input="x", model="m")


def with_anthropic(url):
    import anthropic

    http = httpx_client("httpx2")
    client = anthropic.Anthropic(api_key="dummy", base_url=url, max_retries=0, timeout=timeout(url), http_client=http)
    return client.models.list()


def with_stripe(url, key=None):
    import stripe

    http = stripe.RequestsClient(timeout=timeout(url))
    client = stripe.StripeClient("sk_test_dummy", base_addresses={"api": url}, max_network_retries=0, http_client=http)
    return client.v1.customers.create(options={"idempotency_key": key} if key else {})


@functools.cache
def aws_session():
    import botocore.session

    session = botocore.session.get_session()
    session.set_credentials("dummy", "dummy")
    return session


def with_botocore(url):
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": 1}, read_timeout=timeout(url), defaults_mode="legacy")
    client = aws_session().create_client("kinesis", region_name="us-east-1", endpoint_url=url, config=config)
    return client.list_streams()


def with_azure(url):
    from azure.core import PipelineClient
    from azure.core.rest import HttpRequest

    with PipelineClient(url, policies=[]) as client:
        response = client.send_request(HttpRequest("GET", url), read_timeout=timeout(url))
        response.raise_for_status()
        return response


def with_slack(url):
    import slack_sdk
    from slack_sdk.errors import SlackApiError

    try:
        return slack_sdk.WebClient("dummy", base_url=url + "/", retry_handlers=[], timeout=timeout(url)).api_test()
    except SlackApiError as error:
        if error.response.status_code != 200:
            raise
        return error.response.data  # the server's 200 has no "ok"


def with_github(url):
    import github

    with github.Github(base_url=url, retry=None, timeout=1, seconds_between_requests=None) as client:
        return client.requester.requestJsonAndCheck("GET", "/x")


def with_gspread(url):
    import gspread
    import requests

    with requests.Session() as session:
        client = gspread.HTTPClient(None, session=session)
        client.set_timeout(timeout(url))
        return client.request("get", url)


def with_google_core(url):
    import requests
    from google.api_core import exceptions

    response = requests.get(url, timeout=timeout(url))
    if not response.ok:
        raise exceptions.from_http_response(response)
    return response


def with_google_client(url):
    import httplib2
    from googleapiclient.http import HttpRequest

    return HttpRequest(httplib2.Http(timeout=timeout(url)), lambda response, body: body, url).execute()


PLAIN = {
    "requests": with_requests,
    "httpx": with_httpx,
    "httpx2": functools.partial(with_httpx, module="httpx2"),
    "httpx-async": with_async_httpx,
    "aiohttp": with_aiohttp,
    "urllib3": with_urllib3,
    "urllib": with_urllib,
    "curl-cffi": with_curl,
}
SDKS = {
    "openai": with_openai,
    "anthropic": with_anthropic,
    "stripe": with_stripe,
    "botocore": with_botocore,
    "azure": with_azure,
    "slack": with_slack,
    "github": with_github,
    "gspread": with_gspread,
    "google-api-core": with_google_core,
    "google-api-client": with_google_client,
}
try:  # it replaces urllib3, so it has an environment of its own
    import niquests  # noqa: F401

    PLAIN["niquests"] = functools.partial(with_requests, module="niquests")
except ImportError:
    pass
