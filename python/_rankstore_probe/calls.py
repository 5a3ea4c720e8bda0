"""Tells how far the worker's collectives have come. The agent's end is `python/src/probes.rs`.

A question is a JSON list of a name and its arguments. It and its answer each follow their length.
"""

import ctypes
import json
import os
import socket
from collections.abc import Callable

from . import c10d
from .channel import Channel

_LIBRARY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "rankstore", "_native.abi3.so")


class Calls:
    def __init__(self, address: str) -> None:
        self._serve_recorder = ctypes.CDLL(_LIBRARY).rankstore_serve_recorder
        self._python = Channel(f"{address}-calls", socket.SOCK_STREAM)
        self._native = Channel(f"{address}-recorder", socket.SOCK_STREAM)
        self._answers: dict[str, Callable[..., object]] = {
            "counts": c10d.counts,
            "groups": c10d.groups,
            "position": lambda: c10d.position(*self._python.frames()),
            "records": c10d.records,
            "sites": c10d.sites,
        }

    def start(self) -> None:
        self._python.serve(self._answer, self._python.stop)
        self._native.serve(self._answer_without_the_gil, self._native.stop)

    def _receive(self, length: int) -> bytes:
        is_connected = self._python.is_connected()
        received = self._python.socket.recv(length, socket.MSG_WAITALL) if is_connected else b""
        if len(received) < length:
            raise ConnectionResetError
        return received

    def _answer(self) -> None:
        try:
            while True:
                name, *arguments = json.loads(
                    self._receive(int.from_bytes(self._receive(4), "big"))
                )
                answer = self._answers[name](*arguments)
                data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
                if self._python.is_connected():
                    data = len(data).to_bytes(4, "big") + data
                    self._python.socket.sendall(data, socket.MSG_NOSIGNAL)
        finally:
            self._native.shut_down()

    def _answer_without_the_gil(self) -> None:
        if self._serve_recorder(self._native.socket.fileno()):
            self._python.shut_down()
            raise RuntimeError("PyTorch's flight recorder could not be read")
