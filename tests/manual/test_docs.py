"""The manual's examples run."""

import inspect
import re
import subprocess
import sys
import types
import typing
from pathlib import Path

import pytest

from retry_policy._events import Reason
from retry_policy._options.plan import DEFAULTS

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "docs" / "examples"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, server, fake_clock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block.replace("https://api.example.com", server.url("503,200")), page.name, "exec"), vars(module))
    for test in [value for name, value in vars(module).items() if name.startswith("test_")]:
        fake_clock.sleeps.clear()
        test(*[fake_clock for _ in inspect.signature(test).parameters])


def output_of(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=EXAMPLES, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("example", "lines"),
    [
        ("orders.py", ["9 orders, 18 attempts, 2 refused: 7 booked, 0 doubled, 0 lost", "(Retry-After) > ok"]),
        ("bulk.py", ["failed: [(['row-13'], 'HTTP Error 400", "2059 booked, 0 doubled, 0 lost"]),
        ("outage.py", ["ALERT", "A-2 parked", "4 booked, 0 doubled, 0 lost"]),
    ],
)
def test_a_program(example, lines):
    output = output_of(example)
    assert [line for line in lines if line not in output] == []


def test_the_example_library():
    assert "2 passed" in output_of("-m", "pytest", "library", "--import-mode=prepend", "-p", "no:cacheprovider")


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--check-untyped-defs", "--config-file="], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda checker: checker[0],
)
def test_the_blocks_pass_a_type_checker(checker, tmp_path):
    pytest.importorskip(checker[0])
    for page in PAGES:
        (tmp_path / f"{page.stem}_page.py").write_text("\n".join(BLOCK.findall(page.read_text())))
    done = subprocess.run([sys.executable, "-m", *checker, "."], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_reason_and_every_option_is_in_the_manual():
    why, options = ((ROOT / "docs" / page).read_text() for page in ("why.md", "options.md"))
    assert [reason for reason in typing.get_args(Reason) if f"| `{reason}` |" not in why] == []
    assert [option for option in DEFAULTS if f"`{option}`" not in options] == []


def test_the_tutorials_functions(server, fake_clock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(BLOCK.findall((ROOT / "docs" / "tutorial.md").read_text())), shop := {"__name__": "shop"})
    shop["SHOP_URL"] = url = server.url("drop,200")
    assert shop["charge"]("A-17", 500) == shop["charge"]("A-17", 500)
    assert (len(server.seen(url)), server.times_applied(url)) == (3, 1)
    shop["SHOP_URL"] = server.url("503,200")
    assert shop["get_stock"]("pen")["id"] == "1"
    shop["SHOP_URL"] = server.url("429+1,404,200")
    assert len(shop["set_prices"]({f"item-{number}": 100 for number in range(5)})) == 1
