"""The options of a policy: their types, their checks, and overrides by name."""
