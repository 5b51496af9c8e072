"""The step loop."""

from collections.abc import Callable, Sequence

from inflight.executor.engine import Engine
from inflight.request import Cancel, Request, StepOutput

Receive = Callable[[bool], Sequence[Request | Cancel] | None]
Send = Callable[[StepOutput], None]


def run_loop(engine: Engine, receive: Receive, send: Send) -> None:
    """Steps until `receive` returns None.

    `receive(wait)` returns what has arrived, and may block only if `wait` says that the engine is idle. `send` gets
    each step's output, and must not block.
    """
    while (messages := receive(not engine.busy)) is not None:
        for message in messages:
            if isinstance(message, Cancel):
                engine.cancel(message.id)
            else:
                engine.submit(message)
        if engine.busy and (output := engine.step()):
            send(output)
