"""Sockets under both pollers: epoll, and the one for systems that lack it."""

import asyncio
import random
import socket

import pytest

from pgweir.net.poller import Poller, poller_of
from pgweir.net.socket_link import SocketLink
from pgweir.net.stream import Stream


@pytest.mark.parametrize("make_poller", [poller_of, Poller])
async def test_bytes_keep_their_order_through_back_pressure_and_close(make_poller):
    poller, ends = make_poller(asyncio.get_running_loop()), []
    for sock in socket.socketpair():
        sock.setblocking(False)
        stream = Stream(sock)
        stream.link.set_reading(False)
        stream.link = SocketLink(sock, poller, stream)
        ends.append(stream)
    writer, reader = ends
    dice = random.Random(0)
    chunks = [dice.randbytes(dice.choice([1, 100, 200_000])) for _ in range(30)]
    for chunk in chunks:
        writer.link.write(chunk)
    assert not writer.link.writable
    writer.link.close()
    assert [await reader.read(len(chunk)) for chunk in chunks] == chunks
    await reader.ended.wait()
    await writer.ended.wait()
