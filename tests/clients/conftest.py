"""Tests with many more clients, and with real database servers. They need the `test-clients` extra."""

import os

import pytest

from tests.clients import servers

# Nothing may leave loopback: litellm downloads these files when it is imported, and others report telemetry.
for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES"):
    os.environ[f"LITELLM_LOCAL_{name}"] = "True"
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", MISTRAL_SDK_TELEMETRY="false", AWS_EC2_METADATA_DISABLED="true")


@pytest.fixture(scope="session")
def postgres(postgres_server):
    return postgres_server.port


@pytest.fixture(scope="session")
def mysql():
    with servers.mysql() as port:
        yield port


@pytest.fixture(scope="session")
def mongodb():
    with servers.mongodb() as port:
        yield port


@pytest.fixture
def closed_port(server):
    return server.unlistening.getsockname()[1]
