"""The connection between a trial's process and the driver, which are on one node.

It is a socket and not an actor, so that each end learns at once when the other has died.
"""

import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from orchestrator import events

BACKLOG = 128


class Disconnected(BaseException):
    """Not an `Exception`, so that a trial records nothing more once its driver has gone."""


@dataclass
class Link:
    _connection: Connection

    def send(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise Disconnected from None

    def receive(self) -> Any:
        """Raises the message if it is an error."""
        try:
            message = self._connection.recv()
        except (EOFError, OSError):
            raise Disconnected from None
        if isinstance(message, Exception):
            raise message
        return message

    @contextmanager
    def sending_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.send(error)


@dataclass(frozen=True)
class Driver:
    """How a trial reaches its driver."""

    address: Any
    key: bytes = field(repr=False)

    @contextmanager
    def ask(self, method: Callable[..., None], *arguments: object) -> Iterator[Link]:
        """Has the driver call `method` of its service, with the link's other end and `arguments`."""
        try:
            connection = Client(self.address, authkey=self.key)
        except (EOFError, OSError):
            raise Disconnected from None
        with connection:
            (link := Link(connection)).send((method, arguments))
            yield link


@contextmanager
def serving(service: object) -> Iterator[Driver]:
    """On loopback, for those who have the key. Each request is answered in a thread of its own."""
    key, closing = secrets.token_bytes(32), threading.Event()
    listener = Listener(("127.0.0.1", 0), backlog=BACKLOG, authkey=key)

    def accept() -> None:
        while not closing.is_set():
            with suppress(EOFError, OSError, AuthenticationError):
                spawn(answer, listener.accept())
        listener.close()

    def answer(connection: Connection) -> None:
        with connection, suppress(Disconnected), (link := Link(connection)).sending_errors():
            method, arguments = link.receive()
            method(service, link, *arguments)

    def spawn(work: Callable[..., None], *arguments: object) -> None:
        threading.Thread(target=events.bound(work), args=arguments, daemon=True).start()

    spawn(accept)
    driver = Driver(listener.address, key)
    try:
        yield driver
    finally:
        closing.set()
        with suppress(OSError):
            socket.create_connection(driver.address).close()  # Wakes `accept`.
