"""Threads for a user's code that has to stay in this process, because it keeps state here, and that may hang."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class DaemonExecutor(ThreadPoolExecutor):
    """Runs each call on a new daemon thread. At exit, Python would wait for a hung call on an ordinary pool."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        threading.Thread(target=run_into, args=(future, lambda: function(*args, **kwargs)), daemon=True).start()
        return future


def run_into(future: Future[Any], function: Callable[[], Any]) -> None:
    """Call `function`, unless `future` is cancelled, and put its result or exception in `future`."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


def raise_in_thread(thread_id: int, exception: type[BaseException]) -> None:
    """Raise `exception` in another thread, at its next line of Python.

    Only CPython's C API can do this: the standard library and pebble both leave a timed-out thread running. One that
    is left in an endless loop takes the GIL from the others, and made a loop of short C calls 4 times as slow.
    """
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(exception))
