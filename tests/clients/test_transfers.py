"""Threads move money between a few accounts in serializable transactions. Each transfer must be applied once."""

import asyncio
import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import psycopg
import pytest
from sqlalchemy import text

from retry_policy import TRANSACTION_CONFLICT, TRANSIENT, exponential, retry_policy
from tests.clients import sql

ACCOUNTS, THREADS, EACH = 3, 6, 15


def statements(number, source, sink, amount):
    return [
        "set transaction isolation level serializable",
        f"update accounts set balance = balance - {amount} where id = {source}",
        f"insert into transfers values ({number})",
        f"update accounts set balance = balance + {amount} where id = {sink}",
    ]


def with_psycopg(policy, port, transfers):
    @policy
    def transfer(connection, details):
        with connection.transaction():
            for statement in statements(*details):
                connection.execute(statement)

    with psycopg.connect(sql.postgres_url(port)) as connection:
        for details in transfers:
            transfer(connection, details)


def with_asyncpg(policy, port, transfers):
    @policy
    async def transfer(connection, details):
        async with connection.transaction():
            for statement in statements(*details):
                await connection.execute(statement)

    async def main():
        connection = await asyncpg.connect(sql.postgres_url(port))
        for details in transfers:
            await transfer(connection, details)
        await connection.close()

    asyncio.run(main())


def with_sqlalchemy(policy, port, transfers):
    @policy
    def transfer(connection, details):
        with connection.begin():
            for statement in statements(*details):
                connection.execute(text(statement))

    with sql.engine(port, "SERIALIZABLE").connect() as connection:
        for details in transfers:
            transfer(connection, details)


def with_django(policy, port, transfers):
    from django.db import connections, transaction

    @policy
    @transaction.atomic(using="bank")
    def transfer(details):
        with connections["bank"].cursor() as cursor:
            for statement in statements(*details):
                cursor.execute(statement)

    with contextlib.closing(sql.django_connection(port)) as connections["bank"]:
        for details in transfers:
            transfer(details)


@pytest.mark.parametrize("client", [with_psycopg, with_asyncpg, with_sqlalchemy, with_django])
def test_every_transfer_is_applied_once(client, postgres):
    sql.psycopg(
        postgres,
        "drop table if exists accounts, transfers",
        f"create table accounts as select generate_series(0, {ACCOUNTS - 1}) id, 0 balance",
        "create table transfers (number int)",
    )
    chance, attempts = random.Random(0), []
    transfers = [(n, *chance.sample(range(ACCOUNTS), 2), chance.randint(1, 99)) for n in range(THREADS * EACH)]
    policy = retry_policy(
        retry_on=[TRANSIENT, TRANSACTION_CONFLICT],
        idempotent=False,
        max_tries=200,
        backoff=exponential(0.005, cap=0.1),
        on_attempt=attempts.append,
    )
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(lambda first: client(policy, postgres, transfers[first::THREADS]), range(THREADS)))

    balances = [0] * ACCOUNTS
    for _, source, sink, amount in transfers:
        balances[source] -= amount
        balances[sink] += amount
    assert sql.psycopg(postgres, "select balance from accounts order by id") == [(each,) for each in balances]
    assert sql.psycopg(postgres, "select * from transfers order by 1") == [each[:1] for each in transfers]
    assert len(attempts) > len(transfers)
