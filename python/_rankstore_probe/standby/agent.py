"""A standby's connection to its agent. Each message is JSON."""

import json
import os
import select
import socket
from typing import NamedTuple

LONGEST_MESSAGE = 1 << 16
_LONGEST_REASON = 1000


class Start(NamedTuple):
    variables: dict[str, str]
    stdout: int
    stderr: int


class Agent:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._poll = connection, select.poll()
        connection.set_inheritable(False)
        self._poll.register(connection, select.POLLIN)

    def keep_through_exec(self) -> None:
        self._socket.set_inheritable(True)

    def has_called(self) -> bool:
        return bool(self._poll.poll(0))

    def receive(self, timeout: float | None) -> Start | None:
        if not self._poll.poll(None if timeout is None else 1000 * timeout):
            return None
        message, descriptors, *_ = socket.recv_fds(self._socket, LONGEST_MESSAGE, 2)
        if not message:
            os._exit(0)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return Start(json.loads(message), *descriptors)

    def say_ready(self, lazy_imports: int) -> None:
        self._say("ready", lazy_imports)

    def say_left_out(self, module: str, why: str) -> None:
        self._say("left out", module, why[:_LONGEST_REASON])

    def say_given_up(self, why: str, is_final: bool) -> None:
        self._say("given up", why[:_LONGEST_REASON], is_final)

    def say_started(self, how: str) -> None:
        self._say("started", how[:_LONGEST_REASON])
        self._socket.close()

    def _say(self, *message: object) -> None:
        try:
            self._socket.send(json.dumps(message).encode(), socket.MSG_NOSIGNAL)
        except OSError:
            # The agent has gone, or an import has closed the descriptor.
            os._exit(1)
