"""Turns the native module's methods into coroutines."""

import asyncio
import functools
import weakref
from collections.abc import Callable, Coroutine
from types import TracebackType
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from rankstore import _native

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Native = TypeVar("_Native")
_Self = TypeVar("_Self")


class _Dispatcher:
    """Wakes the tasks of one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.wakeups = _native.Wakeups()
        self.waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.wakeups.fileno(), self._wake)

    def _wake(self) -> None:
        for number in self.wakeups.take():
            # A number may outlive its call, and then costs another one a poll.
            woken = self.waiting.get(number)
            if woken is not None and not woken.done():
                woken.set_result(None)


_dispatchers = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Dispatcher]()


async def result_of(reply: _Result) -> _Result:
    """Takes what a native method gave, which its stub describes as the result itself."""
    if not isinstance(reply, _native.Call):
        return reply
    loop, number = asyncio.get_running_loop(), id(reply)
    dispatcher = _dispatchers.get(loop) or _dispatchers.setdefault(loop, _Dispatcher(loop))
    try:
        while (outcome := reply.poll(dispatcher.wakeups, number)) is None:
            woken = dispatcher.waiting[number] = loop.create_future()
            await woken
        return cast(_Result, outcome[0])
    finally:
        dispatcher.waiting.pop(number, None)
        reply.close()


def awaited(
    method: Callable[Concatenate[_Native, _Arguments], _Result],
) -> Callable[Concatenate[Any, _Arguments], Coroutine[Any, Any, _Result]]:
    """A method of a `Wrapper`, with the arguments of the native one."""

    @functools.wraps(method)
    async def call(
        self: "Wrapper[_Native]", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        return await result_of(method(self._inner, *args, **kwargs))

    return call


class Wrapper(Generic[_Native]):
    def __init__(self, inner: _Native) -> None:
        self._inner = inner

    def __repr__(self) -> str:
        return repr(self._inner).replace("rankstore.", "rankstore.asyncio.", 1)


class Closing(Wrapper[_Native]):
    """A wrapper for `async with`, which ends as `with` does."""

    async def __aenter__(self: _Self) -> _Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await result_of(cast(Any, self._inner).__exit__(kind, error, traceback))
