"""What is known about clients and vendors. A new client is a new row.

Patterns are kept as text, which `re` compiles on first use.
"""

import errno
from typing import NamedTuple


class ErrorKind(NamedTuple):
    """What an error's class alone says of a failure."""

    transient: bool
    sent: bool  # the request may have reached the server
    wraps: bool  # an error further down the chain may know better
    judged_by_status: bool = True  # an error status that it carries knows better


FINAL = ErrorKind(transient=False, sent=True, wraps=False)
REJECTED = ErrorKind(transient=False, sent=False, wraps=False)  # bad URL, header or certificate
LOST = ErrorKind(transient=True, sent=True, wraps=False)  # timed out, reset, dropped or truncated
UNSENT = ErrorKind(transient=True, sent=False, wraps=False)
CONNECTING = ErrorKind(transient=True, sent=False, wraps=True)
WRAPPER = ErrorKind(transient=True, sent=True, wraps=True)
ANSWER = ErrorKind(transient=False, sent=True, wraps=False, judged_by_status=False)  # a web route's own reply
SUSPECT = ErrorKind(transient=False, sent=True, wraps=True)  # final unless what it wraps is transient

# Top-level packages whose classes have the same names and meanings as another's.
ALIASES = {
    "aiobotocore": "botocore",
    "anthropic": "openai",
    "google_auth_httplib2": "google",
    "httpcore": "httpx",
    "httpcore2": "httpx",
    "httpx2": "httpx",
    "niquests": "requests",
    "urllib3_future": "urllib3",
}

# By top-level package. The first class in an error's MRO that has a row decides.
_ERRORS: dict[str, dict[ErrorKind, str]] = {
    "builtins": {LOST: "ConnectionError TimeoutError", UNSENT: "ConnectionRefusedError"},
    "socket": {UNSENT: "gaierror"},
    "ssl": {
        LOST: "SSLEOFError SSLZeroReturnError SSLSyscallError SSLWantReadError SSLWantWriteError",
        REJECTED: "SSLCertVerificationError",
        FINAL: "SSLError",
    },
    "asyncio": {LOST: "IncompleteReadError"},
    "trio": {LOST: "TooSlowError"},
    "http": {LOST: "IncompleteRead BadStatusLine", REJECTED: "InvalidURL"},
    "urllib": {LOST: "ContentTooShortError", SUSPECT: "URLError"},
    "urllib3": {
        LOST: "TimeoutError ProtocolError IncompleteRead",
        UNSENT: "ConnectTimeoutError EmptyPoolError",
        WRAPPER: "MaxRetryError ProxyError",
        SUSPECT: "SSLError",
        REJECTED: "LocationValueError",
    },
    "requests": {
        LOST: "Timeout ChunkedEncodingError",
        UNSENT: "ConnectTimeout",
        WRAPPER: "ConnectionError RetryError",
        SUSPECT: "SSLError",
        REJECTED: "InvalidSchema MissingSchema InvalidURL InvalidHeader URLRequired",
    },
    "httpx": {
        LOST: "TimeoutException NetworkError RemoteProtocolError",
        UNSENT: "ConnectTimeout PoolTimeout",
        CONNECTING: "ConnectError",
        REJECTED: "UnsupportedProtocol InvalidURL",
        FINAL: "LocalProtocolError",
    },
    "aiohttp": {
        LOST: "ClientOSError ClientConnectionResetError ServerDisconnectedError ServerTimeoutError ClientPayloadError",
        UNSENT: "ClientConnectorError ConnectionTimeoutError",
        REJECTED: "ClientSSLError ServerFingerprintMismatch InvalidURL NonHttpUrlClientError",
        ANSWER: "HTTPException",
    },
    "curl_cffi": {
        LOST: "ConnectionError Timeout IncompleteRead",
        UNSENT: "DNSError",
        REJECTED: "SSLError InvalidSchema InvalidURL",
    },
    "botocore": {
        LOST: "ReadTimeoutError ConnectionClosedError IncompleteReadError ResponseStreamingError",
        UNSENT: "EndpointConnectionError ConnectTimeoutError ProxyConnectionError",
        SUSPECT: "SSLError HTTPClientError",
    },
    "openai": {LOST: "APITimeoutError", WRAPPER: "APIConnectionError"},
    "stripe": {WRAPPER: "APIConnectionError"},
    "azure": {
        LOST: "ServiceResponseTimeoutError IncompleteReadError",
        WRAPPER: "ServiceRequestError ServiceResponseError",
    },
    "httplib2": {UNSENT: "ServerNotFoundError"},
    "google": {SUSPECT: "RetryError TransportError"},
    "starlette": {ANSWER: "HTTPException"},
    "werkzeug": {ANSWER: "HTTPException"},
    "litestar": {ANSWER: "HTTPException"},
    "sanic": {ANSWER: "SanicException"},
    "rest_framework": {ANSWER: "APIException"},
    "retry_policy": {
        REJECTED: "CircuitOpenError LimitError SpentStream",
        UNSENT: "UnmatchedWrite",
        FINAL: "RetryPolicyError",
    },
}
ERRORS = {
    (package, name): kind for package, rows in _ERRORS.items() for kind, names in rows.items() for name in names.split()
}

# Where a wrapper keeps the original when it is not the cause.
INNER_ERROR_ATTRIBUTES = ("inner_exception", "reason", "cause")
# Raised from a network error, these are still the program's own mistakes.
BUGS = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError, ValueError)

ERRNOS = dict.fromkeys([errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN, errno.EHOSTDOWN, errno.ENETRESET], LOST)
CURL_CODES = {5: UNSENT, 7: UNSENT, 16: LOST, 92: LOST}
# curl has one code for a dropped handshake and for TLS spoken to a plain port.
CURL_DROPPED_HANDSHAKE = r"(?i)SSL_ERROR_SYSCALL|closed abruptly|reset by peer|unexpected eof"

GRPC_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ABORTED": 409,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
GRPC_FINAL_DETAILS = r"CERTIFICATE_VERIFY_FAILED|larger than max"
GRPC_NOT_SENT = (
    r"failed to connect to all addresses|DNS resolution failed|errors resolving|CLIENT: Sent message larger"
    r"|SERVER: Received message larger"
)

# Paths from an error or response to each fact. A step is an attribute or, in a dict, a key.
STATUS_PATHS = (
    ("status_code",),
    ("status",),
    ("http_status",),
    ("response", "status_code"),
    ("response", "status"),
    ("response", "ResponseMetadata", "HTTPStatusCode"),
)
HEADER_PATHS = (("headers",), ("response", "headers"), ("response", "ResponseMetadata", "HTTPHeaders"), ("resp",))
REQUEST_PATHS = (("request",), ("request_info",), ("response", "request"))
# These are read from the instance's own dict, so that looking never reads from the network.
BODY_ATTRIBUTES = (
    "_content",
    "_body",
    "content",
    "body",
    "http_body",
    "_data",
    "code",
    "type",
    "_GithubException__data",
    "_retry_policy_body",
)

# A web framework's outgoing response is an answer, not a failure.
SERVER_PACKAGES = frozenset({"starlette", "werkzeug", "django", "sanic", "litestar", "falcon", "bottle", "quart"})
SERVER_MODULES = ("aiohttp.web",)

PLAIN_CLIENTS = frozenset(
    {"requests", "httpx", "aiohttp", "urllib3", "urllib", "http", "httplib2", "curl_cffi", "azure"}
)
# An SDK's request is a write only if `writes.py` has a reader for it that says so. The others' makers retry theirs.
SDKS = frozenset({"openai", "botocore", "google", "googleapiclient", "grpc", "slack_sdk", "stripe"})
CLIENTS = PLAIN_CLIENTS | SDKS
# What clients are built on. Like the standard library, these make no requests of their own.
PLUMBING = frozenset({"aiohappyeyeballs", "anyio", "h11", "h2", "outcome", "retry_policy", "trio", "uvloop", "wrapt"})
# These say how a call is made, not what it does, so a new one does not make a new call.
CLIENT_CLASSES = {
    "aiohttp": ("ClientSession",),
    "azure": ("PipelineClientBase",),
    "botocore": ("BaseClient",),
    "curl_cffi": ("BaseSession",),
    "google": ("Client",),
    "httpx": ("BaseClient",),
    "openai": ("BaseClient",),
    "requests": ("Session",),
    "slack_sdk": ("BaseClient", "AsyncBaseClient"),
    "stripe": ("StripeClient",),
    "urllib3": ("PoolManager",),
}
REDIRECT_FUNCTIONS = frozenset({"resolve_redirects", "http_error_302"})
WRITE_METHODS = frozenset({"POST", "PATCH"})
KEY_HEADERS = (
    "idempotency-key",
    "x-idempotency-key",  # Open Banking
    "paypal-request-id",
    "x-payout-idempotency",  # Razorpay
    "repeatability-request-id",  # Azure
)
# A gateway sends these when it has passed the request on, and has had no proper answer.
LOST_REPLY_STATUSES = frozenset({502, 504, 520, 524})

SHOULD_RETRY_HEADERS = ("x-should-retry", "stripe-should-retry")
MILLISECOND_HEADERS = ("retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after")

# Searched for in the body, with these statuses only.
BODY_STATUSES = frozenset({403, 409, 429, 503})
SPENT_QUOTA = r"insufficient_quota|credit_balance_exhausted|(?:organization|project)_(?:spend|usage)_limit_exceeded"
THROTTLED_403 = r"(?i)rate.?limit.?exceeded|(secondary rate limit)"
SECONDARY_LIMIT_WAIT = 60.0  # GitHub asks for a minute when it gives no time
KEY_IN_USE = (
    r"(?is)(?=.*idempoten).*(?:in.use|in.progress|in.flight|outstanding|processing|being processed|still|concurrent)"
)

AWS_THROTTLES = frozenset(
    {
        "BandwidthLimitExceeded",
        "EC2ThrottledException",
        "LimitExceededException",
        "PriorRequestNotComplete",
        "ProvisionedThroughputExceededException",
        "RequestLimitExceeded",
        "RequestThrottled",
        "RequestThrottledException",
        "SlowDown",
        "ThrottledException",
        "Throttling",
        "ThrottlingException",
        "TooManyRequestsException",
        "TransactionInProgressException",
    }
)
# Errors that the LLM SDKs raise from inside a 200 stream, and the status that each stands for.
STREAM_ERRORS = {"overloaded_error": 529, "api_error": 500, "server_error": 500, "rate_limit_error": 429}
# All that urllib3 keeps of the status when its own retries run out.
STATUS_IN_TEXT = r"too many ([45][0-9][0-9]) error responses"
