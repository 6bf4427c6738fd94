"""A process that calls one reward function: pickled arguments in, pickled results out, until its input ends."""

from __future__ import annotations

import asyncio
import faulthandler
import inspect
import os
import pickle
import signal
import sys

from ding_rlhf.errors import describe
from ding_rlhf.reward_model.arguments import call_with_notes
from ding_rlhf.user_code import load_object, raised_at


def serve() -> None:
    # A scheduler signals every process of a job, and the trainer then needs us for its last iteration.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which the function's own children would inherit
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the function prints must not reach the replies
    faulthandler.register(signal.SIGVTALRM)  # the trainer asks where a hung call is stuck
    sys.path[:], given = pickle.load(requests)
    loop, function = asyncio.new_event_loop(), None
    while function is None or requests.peek(1):
        try:
            if function is None:
                function, reply = load_object(given) if isinstance(given, str) else pickle.loads(given), None
            else:
                arguments = pickle.load(requests)
                result, notes = call_with_notes(function, arguments)
                reply = loop.run_until_complete(result) if inspect.isawaitable(result) else result, notes
            replies.write(pickle.dumps((reply, None)))
        except (Exception, SystemExit) as error:
            replies.write(pickle.dumps((None, describe(error) + raised_at(error))))
            return
        finally:
            replies.flush()


if __name__ == "__main__":
    serve()
