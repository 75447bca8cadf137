import collections
import dataclasses
import datetime as dt
import enum
import json
import math
import re
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Generic, TypeVar
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retry_policy._storage import codec


class Size(enum.IntEnum):
    BIG = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Line:
    what: object
    tags: list = dataclasses.field(default_factory=list)
    count: int = 1


@dataclasses.dataclass
class Priced:
    cents: int

    def __post_init__(self):
        self.cents *= 100
        self.derived = self.cents + 1


def round_trip(value):
    return codec.decode(json.loads(codec.dumps(codec.Encoder().encode(value))))


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(),
    st.sampled_from(["$", "v"]),
    st.binary(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.dates(),
    st.times().map(lambda t: t.replace(fold=0)),
    st.timedeltas(),
    st.datetimes(),
    st.just(Size.BIG),
)


@given(
    st.recursive(
        scalars,
        lambda inner: (
            st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(scalars, inner) | st.builds(Line, inner)
        ),
    )
)
def test_values_come_back_equal_and_of_the_same_type(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        dt.datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
        dt.datetime(2027, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=5))),
        math.nan,
        re.IGNORECASE | re.DOTALL,
        {uuid.UUID(int=1)},
        frozenset({(1, 2)}),
        bytearray(b"x"),
        Path("a/b"),
        Decimal("1.50"),
        "\udc80\x00",
        {"$": "tuple", "v": []},
    ],
    ids=ascii,
)
def test_odd_values(value):
    assert repr(round_trip(value)) == repr(value)


def test_a_dataclass_is_not_built_a_second_time():
    @dataclasses.dataclass
    class Local:
        priced: Priced

    assert vars(round_trip(Local(Priced(2))).priced) == {"cents": 200, "derived": 201}


def test_new_fields_take_their_defaults():
    def stored(fields, name=f"{__name__}:Line"):
        return {"$": "dataclass", "v": [name, fields, {}]}

    assert codec.decode(stored({"what": 1})) == Line(1)
    renamed = [stored({"what": 1, "amount": 5}), {"$": "enum", "v": [f"{__name__}:Size", "HUGE"]}]
    for data in (
        *renamed,
        stored({}),
        stored({}, "os:system"),
        stored({}, "subprocess:Popen"),
        stored({}, "antigravity:X"),
    ):
        with pytest.raises(LookupError):
            codec.decode(data)


def test_an_enum_is_stored_by_name():
    assert codec.Encoder().encode(Size.BIG) == {"$": "enum", "v": [f"{__name__}:Size", "BIG"]}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def test_what_is_refused():
    doubling = [0]
    for _ in range(50):
        doubling = [doubling, doubling]
    odd = [dataclasses.make_dataclass("D", [], bases=(dict,))(), dt.time(1, tzinfo=ZoneInfo("Europe/Berlin"))]
    for value in (
        *odd,
        object(),
        collections.OrderedDict(),
        collections.namedtuple("N", "a")(1),
        type("S", (str,), {})(),
    ):
        with pytest.raises(TypeError, match="no stable form"):
            round_trip(value)
    for value, limit in (
        (nested(65), "64 deep"),
        ("x" * 2**24, "8 MiB"),
        ({"k" * 2**24: 1}, "8 MiB"),
        (doubling, "8 MiB"),
    ):
        with pytest.raises(ValueError, match=limit):
            round_trip(value)
    assert round_trip(nested(64)) == nested(64)


Item = TypeVar("Item")


class Page(pydantic.BaseModel, Generic[Item], extra="allow"):
    items: list[Item]
    size: int = 10
    _cursor: str = "start"

    @pydantic.field_validator("size")
    @classmethod
    def doubled(cls, size):
        return 2 * size


def test_a_pydantic_model_comes_back_whole_and_is_not_validated_again():
    page = Page[Page](items=[Page(items=[Decimal("1.0"), Line(1)], size=3)], unknown=b"x")
    page._cursor = "next"
    copy = round_trip(page)
    assert (copy, type(copy), copy.model_fields_set) == (page, Page[Page], {"items", "unknown"})
    assert (copy.items[0].size, copy._cursor, copy.unknown) == (6, "next", b"x")


def test_a_pydantic_model_changes_as_a_dataclass_does():
    def stored(**fields):
        data = codec.Encoder().encode(Page[int](items=[1]))
        data["v"][0][0], data["v"][1]["fields"] = "unloaded:Page[int]", fields
        return data

    assert codec.decode(stored(items=[1])) == Page(items=[1])
    for fields, message in ({"items": [], "old": 1}, "no field old"), ({}, "a new field, items"):
        with pytest.raises(codec.Changed, match=message):
            codec.decode(stored(**fields))


def test_a_secret_in_a_model_is_refused():
    with pytest.raises(TypeError, match="SecretStr"):
        round_trip(Page(items=[pydantic.SecretStr("hunter2")]))
