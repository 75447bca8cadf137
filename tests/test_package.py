"""The public names, the layers, the types, and the installed package."""

import ast
import importlib
import logging
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pytest

import retry_policy
from retry_policy._options.keywords import NamedOptions
from retry_policy._options.plan import DEFAULTS

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "retry_policy"

PUBLIC = {
    "": "Applied Attempt BreakerChange Call CallParked CircuitBreaker CircuitOpenError Clock ConcurrencyLimit Failure "
    "Ledger LedgerError LimitError Outcome PendingCall PendingQueue RateLimiter RetryBudget RetryPolicy "
    "RetryPolicyError StoreError TRANSACTION_CONFLICT TRANSIENT TryAgain add_listener configure current_key "
    "exponential failure_of fixed "
    "key_from_args parse_retry_after policy_from raise_failure random_key retry_policy time_left",
    ".stores": "KEEP MemoryStore PostgresStore RedisStore Row SQLiteStore Space Store",
    ".testing": "FakeClock FakeResponse LOST_REPLY inject no_retries",
    ".integrations.aiohttp": "retry_middleware",
    ".integrations.httpx": "AsyncRetryTransport RetryTransport",
    ".integrations.httpx2": "AsyncRetryTransport RetryTransport",
    ".integrations.opentelemetry": "instrument",
    ".integrations.requests": "RetryAdapter",
}
METHODS = {
    "RetryPolicy": "acall amap call map replace",
    "RateLimiter": "adaptive reset",
    "CircuitBreaker": "reset state trip",
    "PendingQueue": "areplay drop list replay requeue",
    "Ledger": "forget",
}


@pytest.mark.parametrize("module", PUBLIC)
def test_public_names(module):
    module, names = importlib.import_module("retry_policy" + module), PUBLIC[module].split()
    assert sorted(module.__all__) == names
    assert all(getattr(module, name).__doc__ for name in names)


@pytest.mark.parametrize("name", METHODS)
def test_public_methods(name):
    members = dir(getattr(importlib.import_module("retry_policy"), name))
    assert [member for member in members if not member.startswith("_")] == METHODS[name].split()


def imports():
    """Each module, and the modules of the package that it imports."""
    for path in SOURCE.rglob("*.py"):
        parts, found = path.relative_to(SOURCE).with_suffix("").parts, set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = parts[: len(parts) - node.level]
                found |= {(*base, *node.module.split("."))} if node.module else {(*base, n.name) for n in node.names}
        yield parts, found


def test_imports_point_one_way():
    import graphlib

    layers = "_classify _callables _guards _durable _options _call _drivers _policy stores testing integrations _cli"
    rank = {name: index for index, name in enumerate([*layers.split(), "__init__", "__main__"], 1)}
    graph = dict(imports())
    assert [(a, b) for a, found in graph.items() for b in found if rank.get(b[0], 0) > rank.get(a[0], 0)] == []
    graphlib.TopologicalSorter(graph).prepare()


def test_the_core_of_the_classifier_names_no_client():
    from retry_policy._classify.clients import FAMILIES, PLUMBING

    packages = {package for family in FAMILIES if family is not PLUMBING for package in family.packages}
    classes = {name for family in FAMILIES for names in family.errors.values() for name in names.split()}
    for path in (SOURCE / "_classify").glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
        assert not texts & (packages | classes), path.name
    files = {path.stem for path in (SOURCE / "_classify" / "clients").glob("[a-z]*.py")}
    assert sorted(type(family).__module__.rpartition(".")[2] for family in FAMILIES) == sorted(files)


TYPED = """
from collections.abc import Iterator
from typing import assert_type
from retry_policy import Failure, Outcome, RetryPolicy, fixed, policy_from, retry_policy, time_left

POLICY = retry_policy(max_tries=3, backoff=fixed(1), retry_on=[OSError, 503, "5xx"])

@retry_policy
def bare(a: int, *, b: str = "") -> bytes:
    return b""

@POLICY
async def later(a: int) -> str:
    return ""

class Client:
    retry = POLICY

    @policy_from("retry")
    def pages(self, a: int) -> Iterator[int]:
        yield a

    @retry_policy(max_time=5)
    @classmethod
    def make(cls, a: int) -> float:
        return 0.0

async def main() -> None:
    assert_type(POLICY.replace(max_tries=1), RetryPolicy)
    assert_type(bare(1, b="x"), bytes)
    assert_type(await later(1), str)
    assert_type(Client().pages(1), Iterator[int])
    assert_type(Client.make(1), float)
    assert_type(POLICY.call(bare, 1), bytes)
    assert_type(await POLICY.acall(later, 1), str)
    assert_type(time_left(at_most=5), float)
    outcomes: list[Outcome[int, bytes]] = list(POLICY.map(bare, [1]))
    async for outcome in POLICY.amap(later, [len(outcomes)]):
        if outcome.ok:
            outcome.value.upper()
            outcome.value + 1  # wrong
        if outcome.ok is False:
            assert_type(outcome.failure, Failure)
    retry_policy(before_retry=lambda attempt: attempt.call.arguments, fallback=lambda failure: failure.call.name)
    retry_policy(before_retry=lambda attempt: attempt.call.argument)  # wrong
    async for attempt in POLICY:
        with attempt:
            assert_type(attempt.number, int)
    bare("1")  # wrong
    await later(b=1, a=1)  # wrong
    Client().pages("1")  # wrong
    POLICY.call(bare, "1")  # wrong
    await POLICY.acall(later, "1")  # wrong
    retry_policy(max_tries="3")  # wrong
    POLICY.replace(max_trys=3)  # wrong
"""


@pytest.mark.parametrize(
    "checker", [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]], ids=lambda c: c[0]
)
def test_types_are_kept_and_wrong_arguments_are_flagged(checker, tmp_path):
    pytest.importorskip(checker[0])
    (tmp_path / "user.py").write_text(TYPED)
    output = subprocess.run(
        [sys.executable, "-m", *checker, "user.py"], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    flagged = {int(line) for line in re.findall(r"user\.py:(\d+)(?::\d+ -|:) error", output)}
    assert flagged == {number for number, line in enumerate(TYPED.split("\n"), 1) if line.endswith("# wrong")}, output


def test_importing_and_retrying_load_nothing_heavy():
    program = """
import sys
before = set(sys.modules)
import retry_policy, retry_policy.testing
errors = [TimeoutError()]
@retry_policy.retry_policy(backoff=retry_policy.fixed(0))
def work():
    if errors:
        raise errors.pop()
work()
print(*set(sys.modules) - before)
"""
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert [name for name in modules if name.startswith(("retry_policy._durable", "retry_policy._storage"))] == []
    loaded = {name.partition(".")[0] for name in modules}
    assert loaded - sys.stdlib_module_names <= {"retry_policy", "_missing_stdlib_info"}
    assert not loaded & {"json", "uuid", "decimal"}
    assert not loaded & {"asyncio", "sqlite3", "ssl", "email", "concurrent", "http"}


@pytest.mark.parametrize(
    "options",
    [
        "",
        "idempotency_key=random_key",
        "pending=PendingQueue(SQLiteStore(path))",
        "ledger=Ledger(SQLiteStore(path)), idempotency_key=key_from_args('order')",
        "limiter=RateLimiter(1000, per=1, name='api', store=SQLiteStore(path)), breaker=CircuitBreaker()",
    ],
)
def test_a_call_imports_nothing_that_a_fork_could_cut_short(options, tmp_path):
    program = f"""
import sys
from retry_policy import CircuitBreaker, Ledger, PendingQueue, RateLimiter, fixed, key_from_args, random_key
from retry_policy import configure, retry_policy
from retry_policy.stores import SQLiteStore
path, errors = sys.argv[1], [ConnectionRefusedError()]
@retry_policy(name="shop", backoff=fixed(0))
def send(order):
    if errors:
        raise errors.pop()
configure("shop", {options})
before = set(sys.modules)
send(1)
print(errors, set(sys.modules) - before)
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "store"], text=True) == "[] set()\n"


def test_every_class_has_a_docstring():
    classes = [node for path in SOURCE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    assert [node.name for node in classes if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)] == []


def test_the_options_that_are_typed_are_those_that_are_checked():
    assert NamedOptions.__annotations__.keys() == DEFAULTS.keys()


def test_help_and_the_docstring_that_editors_show_have_each_option_with_its_default():
    written = dict(re.findall(r"^ *- `(\w+)=(.*?)`:", retry_policy.retry_policy.__doc__, re.MULTILINE))
    names = {"logging": logging, "exponential": retry_policy.exponential, "TRANSIENT": retry_policy.TRANSIENT}
    assert {name: eval(default, names) for name, default in written.items()} == DEFAULTS
    signature = pydoc.render_doc(retry_policy.retry_policy).partition("Decorate a function")[0]
    assert [name for name, default in DEFAULTS.items() if f"{name}={default!r}" not in signature] == []
