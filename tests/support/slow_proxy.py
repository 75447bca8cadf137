"""A TCP proxy that adds to each round trip. It runs in a process of its own, so that it keeps time."""

import asyncio
import contextlib
import multiprocessing
import socket


def serve(listener, port, delay):
    async def pipe(reader, writer):
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):
            while data := await reader.read(2**20):
                loop.call_later(delay / 2, writer.write, data)
        loop.call_later(delay, writer.close)

    async def connect(reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    async def main():
        await (await asyncio.start_server(connect, sock=listener)).serve_forever()

    asyncio.run(main())


@contextlib.contextmanager
def far_away(url, delay):
    """Yields the URL that leads through the proxy."""
    port = int(url.rpartition(":")[2].partition("/")[0])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("fork").Process(target=serve, args=(listener, port, delay))
        process.start()
        try:
            yield url.replace(f":{port}/", f":{listener.getsockname()[1]}/")
        finally:
            process.kill(), process.join()
