"""The owner's side of shared tensors: a thread that exports their segments to who asks for them."""

import contextlib
import functools
import os
import secrets
import socket
import threading
import time
import weakref
from multiprocessing import AuthenticationError, connection, reduction
from typing import Any, NamedTuple

import torch

from ..._arena import Arena
from ..._errors import Error, InvalidState
from .._internals import exports, tensors


class Offer(NamedTuple):
    """How another process of this machine asks for the segments."""

    address: Any
    key: bytes
    number: int


class _Shared(NamedTuple):
    device: int
    segments: list[int]
    storages: list[tuple[weakref.ref[Any], int]]
    """Each with the address at which it was shared."""

    def is_in_place(self) -> bool:
        return all(
            (storage := reference()) is not None and tensors.address_of(storage) == address
            for reference, address in self.storages
        )


class _Server:
    def __init__(self) -> None:
        self._key = secrets.token_bytes(32)
        self._listener = connection.Listener(family="AF_UNIX", backlog=64)
        self._shared: dict[int, _Shared] = {}
        threading.Thread(target=self._accept, name="vmm: share", daemon=True).start()

    def add(self, shared: _Shared) -> Offer:
        for number, old in list(self._shared.items()):
            if not old.is_in_place():
                self._shared.pop(number, None)
        number = secrets.randbits(64)
        self._shared[number] = shared
        return Offer(self._listener.address, self._key, number)

    def _accept(self) -> None:
        while True:
            try:
                peer = self._listener.accept()
                threading.Thread(target=self._serve, args=(peer,), daemon=True).start()
            except (OSError, RuntimeError):  # The process is out of descriptors or of threads.
                time.sleep(0.1)

    def _serve(self, peer: Any) -> None:
        """The segments go over a socket of their own, so that an error can follow at any point."""
        with peer, contextlib.suppress(OSError, EOFError, AuthenticationError):
            connection.deliver_challenge(peer, self._key)
            connection.answer_challenge(peer, self._key)
            shared = self._shared.get(peer.recv())
            own, theirs = socket.socketpair()
            with own:
                with theirs:
                    reduction.send_handle(peer, theirs.fileno(), 0)
                try:
                    _export(shared, own)
                except Error as error:
                    peer.send(error)


def _export(shared: _Shared | None, to: socket.socket) -> None:
    if shared is None or not shared.is_in_place():
        raise InvalidState("the owner has freed or moved a tensor since it shared it")
    for segment in shared.segments:
        Arena.of_process(shared.device).export_buffer(segment, to)


@functools.cache
def _server_of(process: int) -> _Server:
    return _Server()


def offer(device: int, segments: list[int], storages: list[torch.UntypedStorage]) -> Offer:
    """It keeps no storage alive."""
    for storage in storages:
        exports.remember(storage, "it has been shared with another process")
    places = [(weakref.ref(storage), tensors.address_of(storage)) for storage in storages]
    return _server_of(os.getpid()).add(_Shared(device, segments, places))
