"""How a rate limiter spaces its permits."""
