"""Relays loopback ports with a delay, by default to sshd: relay.py ROUND_TRIP [ADDRESS:]PORT=ADDRESS[:PORT]..."""

import asyncio
import contextlib
import functools
import sys
import time

ROUND_TRIP = float(sys.argv[1])


async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    underway: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def deliver() -> None:
        while True:
            due, data = await underway.get()
            await asyncio.sleep(due - time.monotonic())
            if not data:
                return sink.close()
            sink.write(data)

    delivering = asyncio.create_task(deliver())
    with contextlib.suppress(OSError):
        while data := await source.read(2**16):
            underway.put_nowait((time.monotonic() + ROUND_TRIP / 2, data))
    underway.put_nowait((time.monotonic() + ROUND_TRIP / 2, b""))
    await delivering


async def accept(address: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await asyncio.sleep(ROUND_TRIP)  # TCP's own handshake
    host, _, port = address.partition(":")
    far_reader, far_writer = await asyncio.open_connection(host, int(port or 22))
    await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))


async def main() -> None:
    for near, far in (word.split("=") for word in sys.argv[2:]):
        host, _, port = near.rpartition(":")
        await asyncio.start_server(functools.partial(accept, far), host or "127.0.0.1", int(port))
    print("ready", flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
