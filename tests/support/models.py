"""A mock of OpenAI's and Anthropic's APIs, with limits on requests and on tokens, and their real SDKs."""

import copy
import datetime as dt
import email.utils
import json
import math
import random

import anthropic
import httpx2
import openai

from retry_policy import RateLimiter, retry_policy
from retry_policy.integrations.httpx2 import AsyncRetryTransport
from tests.support.quotas import TokenBucket, report
from tests.support.server import Handler, Server

MOST_TOKENS = 1000  # of a reply. A call uses a fifth of that


class Model(Handler):
    def date_time_string(self, timestamp=None):
        return email.utils.formatdate(self.server.now(), usegmt=True)

    def do_POST(self):
        tokens, server = int(json.loads(self.read_body())["messages"][0]["content"]), self.server
        with server.lock:
            now, costs = server.now(), {"requests": 1, "tokens": tokens}
            wait = max(copy.copy(server.quotas[unit]).admit(now, cost) for unit, cost in costs.items())
            headers, server.throttled = {}, server.throttled + bool(wait)
            for unit, quota in server.quotas.items():
                quota.admit(now, 0 if wait else costs[unit])
                headers |= self.report(unit, quota, now)
        if wait:
            error = {"error": {"type": "rate_limit_error", "message": "slow down"}}
            return self.answer(429, error, headers | {"Retry-After": str(math.ceil(wait))})
        usage = {"total_tokens": tokens, "input_tokens": 0, "output_tokens": tokens}
        return self.answer(200, {"id": "1", "choices": [], "content": [], "usage": usage}, headers)

    def report(self, unit, quota, now):
        if "/chat/" in self.path:
            return report("OpenAI", quota, now, unit)
        limit, remaining, reset = quota.standing(now)
        at = dt.datetime.fromtimestamp(math.ceil(now + reset), dt.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        values = {"limit": limit, "remaining": max(int(remaining), 0), "reset": at}
        return {f"anthropic-ratelimit-{unit}-{name}": str(value) for name, value in values.items()}


class Vendor(Server):
    def __init__(self, now, requests, tokens, per):
        super().__init__(handler=Model)
        self.now, self.throttled, self.per = now, 0, per
        self.quotas = {"requests": TokenBucket(requests, per), "tokens": TokenBucket(tokens, per)}

    def least_time(self, rows):
        return self.per * max(len(rows) / self.quotas["requests"].limit, sum(rows) / self.quotas["tokens"].limit)


def some_rows(count):
    dice = random.Random(0)
    return [dice.randint(100, 300) for _ in range(count)]


def sdk(name, vendor, transport=None, max_retries=0):
    """An async function from a row to the tokens that it used."""
    http = httpx2.AsyncClient(transport=transport, trust_env=False)
    options = {"api_key": "dummy", "base_url": vendor.base, "max_retries": max_retries, "http_client": http}
    create = (
        openai.AsyncOpenAI(**options).chat.completions
        if name == "openai"
        else anthropic.AsyncAnthropic(**options).messages
    ).create

    async def ask(row):
        return await create(model="m", max_tokens=MOST_TOKENS, messages=[{"role": "user", "content": str(row)}])

    return ask


def by_decorator(name, vendor):
    requests, tokens = (quota.limit for quota in vendor.quotas.values())
    settling = RateLimiter(
        tokens, vendor.per, cost=lambda call: MOST_TOKENS, used=lambda reply: reply.usage.output_tokens
    )
    return retry_policy(limiter=[RateLimiter(requests, vendor.per), settling])(sdk(name, vendor))


def by_transport(name, vendor):
    return sdk(name, vendor, AsyncRetryTransport(retry_policy(limiter=RateLimiter.adaptive())))
