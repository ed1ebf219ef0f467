"""A bare keep-alive HTTP client. It shares cores with the server, so it does as little as it can."""

import asyncio

import uvloop

from benchmarks.workloads import Batch

HOST = "127.0.0.1"
REQUEST_HEAD = b"POST %b HTTP/1.1\r\nHost: %b:%d\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"


def post_batch(port: int, batch: Batch, concurrency: int) -> list[bytes]:
    """Return the response bodies, in the order of the requests."""
    responses = [b""] * len(batch.bodies)
    # A conversation keeps to one connection: no agent sends a turn before the last one is answered.
    lanes: list[list[int]] = [[] for _ in range(min(concurrency, batch.conversations))]
    for index in range(len(batch.bodies)):
        lanes[index % batch.conversations % concurrency].append(index)

    async def post_lane(lane: list[int]) -> None:
        reader, writer = await asyncio.open_connection(HOST, port, limit=1 << 22)
        try:
            for index in lane:
                body = batch.bodies[index]
                writer.writelines([REQUEST_HEAD % (batch.path, HOST.encode(), port, len(body)), body])
                responses[index] = await _read_response(reader)
        finally:
            writer.close()

    async def post_lanes() -> None:
        await asyncio.gather(*map(post_lane, lanes))

    uvloop.run(post_lanes())
    return responses


async def _read_response(reader: asyncio.StreamReader) -> bytes:
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    length = head.partition(b"\r\ncontent-length:")[2].partition(b"\r\n")[0]
    body = await reader.readexactly(int(length or 0))
    if not length or not head.startswith(b"http/1.1 200"):
        raise RuntimeError(f"Expected status 200 and a Content-Length, but got {head + body[:500]!r}")
    return body
