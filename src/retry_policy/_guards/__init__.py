"""Limiter, concurrency limit, breaker and budget. Each algorithm is a pure step from state and time to new state."""
