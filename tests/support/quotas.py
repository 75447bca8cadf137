"""The four ways in which servers count, and the styles in which they report it.

`admit(now, cost)` returns 0, or the seconds until the request would pass. `standing(now)` gives the size of the
allowance, what remains, and the seconds until it resets.
"""

import math
from collections import deque


class Quota:
    def __init__(self, limit, per, phase=0.0):
        self.limit, self.per, self.phase = limit, per, phase
        self.window, self.used, self.log, self.at = None, 0.0, deque(), 0.0


class FixedWindow(Quota):
    def admit(self, now, cost=1):
        window, into = divmod(now + self.phase * self.per, self.per)
        if window != self.window:
            self.window, self.used = window, 0
        if self.used + cost > self.limit:
            return self.per - into
        self.used += cost
        return 0

    def standing(self, now):
        return self.limit, self.limit - self.used, self.per - (now + self.phase * self.per) % self.per


class SlidingWindow(Quota):
    def admit(self, now, cost=1):
        while self.log and self.log[0][0] <= now - self.per:
            self.used -= self.log.popleft()[1]
        excess = self.used + cost - self.limit
        for at, amount in self.log if excess > 0 else ():
            if (excess := excess - amount) <= 0:
                return at + self.per - now
        self.log.append((now, cost))
        self.used += cost
        return 0

    def standing(self, now):
        """It resets when its oldest request leaves the window."""
        return self.limit, self.limit - self.used, self.log[0][0] + self.per - now


class TokenBucket(Quota):
    @property
    def room(self):
        return self.limit

    def admit(self, now, cost=1):
        rate = self.limit / self.per
        self.used, self.at = max(0.0, min(self.used, self.room) - (now - self.at) * rate), now
        if self.used + cost > self.room + 1e-9:
            return (self.used + cost - self.room) / rate
        self.used += cost
        return 0

    def standing(self, now):
        """It resets when it is full again."""
        return self.room, self.room - self.used, self.used * self.per / self.limit


class LeakyBucket(TokenBucket):
    """It has room for two requests, or a fifth of a second's if that is more, or a tenth of a limit on tokens."""

    @property
    def room(self):
        return max(2, self.limit // self.per // 5) if self.limit < 5000 else self.limit // 10


KINDS = [FixedWindow, SlidingWindow, TokenBucket, LeakyBucket]
EPOCH = 1.8e9


def report(style, quota, now, unit="requests"):
    limit, remaining, reset = quota.standing(now)
    limit, remaining = str(int(limit)), str(max(math.floor(remaining + 1e-9), 0))
    if style == "IETF":
        policy = f'"{unit}";q={quota.limit};w={quota.per}'
        return {"RateLimit": f'"{unit}";r={remaining};t={math.ceil(reset)}', "RateLimit-Policy": policy}
    if style == "OpenAI":
        values = {"limit": limit, "remaining": remaining, "reset": f"{reset // 60:.0f}m{reset % 60:.3f}s"}
        return {f"x-ratelimit-{name}-{unit}": value for name, value in values.items()}
    headers = {"X-RateLimit-Limit": limit, "X-RateLimit-Remaining": remaining}
    if style == "GitHub":
        return headers | {"X-RateLimit-Reset": str(math.ceil(EPOCH + now + reset))}
    return headers | {"X-RateLimit-Reset": f"{EPOCH + now + reset:.3f}", "X-RateLimit-Reset-After": f"{reset:.3f}"}


STYLES = ["GitHub", "Discord", "OpenAI", "IETF"]
