"""Each SQL client, as a function that connects, runs statements with autocommit, and returns the last one's rows."""

import asyncio
import contextlib
import functools


def _run(connection, statements):
    with contextlib.closing(connection):
        cursor = connection.cursor()
        for statement in statements:
            cursor.execute(statement)
        return list(cursor.fetchall()) if cursor.description else None


def postgres_url(port, password="secret"):
    return f"postgresql://app:{password}@127.0.0.1:{port}/postgres?sslmode=disable"


def psycopg(port, *statements, **login):
    import psycopg

    return _run(psycopg.connect(postgres_url(port, **login), autocommit=True), statements)


def psycopg_async(port, *statements, **login):
    import psycopg

    async def main():
        async with await psycopg.AsyncConnection.connect(postgres_url(port, **login), autocommit=True) as connection:
            for statement in statements:
                await connection.execute(statement)

    asyncio.run(main())


def psycopg2(port, *statements, **login):
    import psycopg2

    connection = psycopg2.connect(postgres_url(port, **login))
    connection.autocommit = True
    return _run(connection, statements)


def asyncpg(port, *statements, timeout=None, **login):
    import asyncpg

    async def main():
        connection = await asyncpg.connect(postgres_url(port, **login), command_timeout=timeout)
        try:
            for statement in statements:
                await connection.execute(statement)
        finally:
            connection.terminate()

    asyncio.run(main())


def engine(port, isolation="AUTOCOMMIT", **login):
    import sqlalchemy

    url = postgres_url(port, **login).replace("postgresql", "postgresql+psycopg")
    return sqlalchemy.create_engine(url, isolation_level=isolation, poolclass=sqlalchemy.NullPool)


def sqlalchemy(port, *statements, **login):
    from sqlalchemy import text

    with engine(port, **login).connect() as connection:
        for statement in statements:
            connection.execute(text(statement))


@functools.cache
def _set_up_django():
    import django
    from django.conf import settings

    if not settings.configured:
        settings.configure()
    django.setup()


def django_connection(port, password="secret"):
    from django.db.utils import ConnectionHandler

    _set_up_django()
    database = {"NAME": "postgres", "USER": "app", "PASSWORD": password, "HOST": "127.0.0.1", "PORT": port}
    database |= {"ENGINE": "django.db.backends.postgresql", "OPTIONS": {"sslmode": "disable"}}
    return ConnectionHandler({"default": database})["default"]


def django(port, *statements, **login):
    return _run(django_connection(port, **login), statements)


def pymysql(port, *statements, password="", timeout=None):
    import pymysql

    options = {"user": "root", "password": password, "database": "mysql", "read_timeout": timeout, "ssl_disabled": True}
    return _run(pymysql.connect(host="127.0.0.1", port=port, autocommit=True, **options), statements)


POSTGRES = (psycopg, psycopg_async, psycopg2, asyncpg, sqlalchemy, django)
