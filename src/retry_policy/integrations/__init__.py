"""A policy for every request of an HTTP client, and telemetry. Each module needs the extra of the same name."""
