"""The four ways in which servers count. Each `admit(now)` returns 0, or the seconds until a request would pass."""

from collections import deque


class Quota:
    def __init__(self, limit, per, phase=0.0):
        self.limit, self.per, self.phase = limit, per, phase
        self.window, self.used, self.log, self.at = None, 0.0, deque(), 0.0


class FixedWindow(Quota):
    def admit(self, now):
        window, into = divmod(now + self.phase * self.per, self.per)
        if window != self.window:
            self.window, self.used = window, 0
        if self.used >= self.limit:
            return self.per - into
        self.used += 1
        return 0


class SlidingWindow(Quota):
    def admit(self, now):
        while self.log and self.log[0] <= now - self.per:
            self.log.popleft()
        if len(self.log) >= self.limit:
            return self.log[-self.limit] + self.per - now
        self.log.append(now)
        return 0


class TokenBucket(Quota):
    @property
    def room(self):
        return self.limit

    def admit(self, now):
        rate = self.limit / self.per
        self.used, self.at = max(0.0, min(self.used, self.room) - (now - self.at) * rate), now
        if self.used + 1 > self.room + 1e-9:
            return (self.used + 1 - self.room) / rate
        self.used += 1
        return 0


class LeakyBucket(TokenBucket):
    room = 2


KINDS = [FixedWindow, SlidingWindow, TokenBucket, LeakyBucket]
