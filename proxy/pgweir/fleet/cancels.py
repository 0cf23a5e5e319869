"""Passing a CancelRequest to the fleet's other members, one of which may have its client."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Final

from pgweir.fleet.messages import CANCELS, Cancel, Cancelled, Envelope, Message
from pgweir.net.tasks import spawn

ANSWER_DEADLINE: Final = 1.0  # only the owner answers, so this is how long a wrong key takes


class FleetCancels:
    """Sends this member's cancels, and carries out the others'."""

    def __init__(
        self, member: str, send: Callable[[Envelope], bool], cancel_here: Callable[[bytes], Awaitable[bool]]
    ) -> None:
        self._member = member
        self._send = send
        self._cancel_here = cancel_here
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[None]] = {}

    async def ask(self, key: bytes) -> bool:
        number = next(self._numbers)
        if not self._send((CANCELS, Cancel(member=self._member, number=number, key=key.hex()))):
            return False
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait([answer], timeout=ANSWER_DEADLINE)
        finally:
            self._answers.pop(number, None)
        return answer.done()

    def receive(self, message: Message, _sender: int) -> None:
        if isinstance(message, Cancel) and message.member != self._member:
            spawn(self._carry_out(message))
        elif isinstance(message, Cancelled) and message.member == self._member and message.number in self._answers:
            self._answers.pop(message.number).set_result(None)

    async def _carry_out(self, cancel: Cancel) -> None:
        if await self._cancel_here(bytes.fromhex(cancel.key)):
            self._send((CANCELS, Cancelled(member=cancel.member, number=cancel.number)))
