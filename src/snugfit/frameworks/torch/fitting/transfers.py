"""Copies between the card and the host, on two side streams.

All order goes through the home stream, which is the device's default. A copy first waits for
everything that is queued there, and the home stream waits for the copy before the memory at either
end is used or freed. So the caching allocator, which sees only the home stream, reuses a block
safely, and so does the pool of pinned memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from snugfit.frameworks.torch.fitting import private
from snugfit.frameworks.torch.fitting.buffers import Buffer, tensor_on


class Transfers:
    def __init__(self, device: Any) -> None:
        self.device = device
        self.home = torch.cuda.default_stream(device)
        self.outward, self.inward = torch.cuda.Stream(device), torch.cuda.Stream(device)
        # Each holds the card's end of its copy, or the job could free that too soon.
        self.under_way: dict[Buffer, tuple[Any, Any]] = {}
        self._events: list[Any] = []
        self._ready = torch.cuda.Event()
        self._names = [private.stream_name(one) for one in (self.inward, self.outward, self.home)]

    def start(self, buffer: Buffer, on_card: Any, is_outward: bool) -> None:
        assert buffer.copy
        stream = self.outward if is_outward else self.inward
        self._ready.record(self.home)
        self._ready.wait(stream)
        done = self._events.pop() if self._events else torch.cuda.Event()
        self.under_way[buffer] = on_card, done
        buffer.was_moved = True
        current = private.current_device()
        try:
            private.set_stream(*self._names[is_outward])
            if is_outward:
                buffer.copy.bytes.copy_(on_card, True)
            else:
                on_card.copy_(buffer.copy.bytes, True)
        finally:
            done.record(stream)
            private.set_stream(*self._names[-1])
            if current != self.device.index:  # Setting a stream selects its card.
                torch.cuda.set_device(current)

    def finish(self, buffer: Buffer) -> Any:
        """The card waits, and the host does not. Returns the card's end of the copy."""
        on_card, done = self.under_way[buffer]
        done.wait(self.home)
        self._events.append(done)
        del self.under_way[buffer]
        return on_card

    def follow_users(self, buffer: Buffer) -> None:
        for stream in buffer.streams or ():
            self.home.wait_stream(stream)

    def hold_back_users(self, buffer: Buffer) -> None:
        """Before its block is freed, since that may go back to the pool of one of those streams."""
        self.follow_users(buffer)
        for stream in buffer.streams or ():
            stream.wait_stream(self.home)
        buffer.streams = None

    def add_user(self, buffer: Buffer, stream: Any, writes: bool) -> None:
        is_new = not buffer.streams or stream not in buffer.streams
        if is_new:
            buffer.streams = {stream, *(buffer.streams or ())}
        if buffer.was_moved and (is_new or writes):
            stream.wait_stream(self.home)
            if is_new:  # The block is now the home stream's, whatever the job allocated it on.
                tensor_on(buffer(), torch.uint8).record_stream(stream)

    @contextmanager
    def at_home(self) -> Iterator[None]:
        with torch.cuda.device(self.device), torch.cuda.stream(self.home):
            yield
