"""The known families of clients. A new family is a file here, and a line in `FAMILIES`."""

import functools
import sys

from ..family import ErrorKind, Family
from . import (
    aiohttp,
    aws,
    azure,
    curl,
    dns,
    elasticsearch,
    github,
    google,
    grpc,
    httpx,
    kafka,
    llm,
    mail,
    mongodb,
    mysql,
    orms,
    postgres,
    python,
    rabbitmq,
    redis,
    requests,
    slack,
    sqlite,
    ssh,
    stripe,
    telegram,
    tornado,
    twilio,
    urllib,
    urllib3,
    web_frameworks,
    websockets,
)  # fmt: skip

FAMILIES = (
    aiohttp.Aiohttp(),
    aws.Aws(),
    azure.Azure(),
    curl.Curl(),
    dns.Dns(),
    elasticsearch.Elasticsearch(),
    github.GitHub(),
    google.Google(),
    grpc.Grpc(),
    httpx.Httpx(),
    kafka.Kafka(),
    llm.Llm(),
    mail.Mail(),
    mongodb.MongoDb(),
    mysql.MySql(),
    orms.Orms(),
    postgres.Postgres(),
    PLUMBING := python.Python(),
    rabbitmq.RabbitMq(),
    redis.Redis(),
    requests.Requests(),
    slack.Slack(),
    sqlite.Sqlite(),
    ssh.Ssh(),
    stripe.Stripe(),
    telegram.Telegram(),
    tornado.Tornado(),
    twilio.Twilio(),
    urllib.Urllib(),
    urllib3.Urllib3(),
    web_frameworks.WebFrameworks(),
    websockets.WebSockets(),
)
_BY_PACKAGE = {package: family for family in FAMILIES for package in family.packages}

UNKNOWN = Family()  # the program's own code, and SDKs that are not listed
UNKNOWN.makes_requests = False


@functools.lru_cache(2048)
def family_in(module: object) -> Family:
    top, *rest = str(module).split(".", 2)
    family = _BY_PACKAGE.get(".".join([top, *rest[:1]])) or _BY_PACKAGE.get(top)
    return family or (PLUMBING if top in sys.stdlib_module_names else UNKNOWN)


def family_of(thing: object) -> Family:
    """The family of an error's or a response's class, or of the nearest known class that it descends from."""
    kind: type = type(thing)
    return classify(kind)[0]


@functools.lru_cache(2048)
def classify(kind: type) -> tuple[Family, ErrorKind | None]:
    """A class's family, and what the tables say of it if it is an error."""
    families = [(family_in(base.__module__), base.__name__) for base in kind.__mro__]
    rows = (row for family, name in families for row, names in family.errors.items() if name in names.split())
    known = (family for family, _ in families if family is not UNKNOWN)
    return next(known, UNKNOWN), next(rows, None)


def is_client_class(kind: type) -> bool:
    return any(base.__name__ in family_in(base.__module__).client_classes for base in kind.__mro__)
