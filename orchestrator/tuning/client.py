"""What Ray Tune runs for a trial: a client that holds no CPU, and asks the driver for rung after rung.

A trial that started Ray Train itself could starve the workers, and would leak them when stopped.
"""

import asyncio
from collections import defaultdict
from typing import Any

import ray
from ray.tune import Trainable

Request = tuple[int, int]
"""A trial's number, and a rung's."""


class Desk:
    """The actor at which clients and driver meet."""

    def __init__(self) -> None:
        self._requests: asyncio.Queue[Request] = asyncio.Queue()
        self._answers: dict[Request, asyncio.Future[dict[str, Any]]] = defaultdict(asyncio.Future)

    async def ask(self, request: Request) -> dict[str, Any]:
        if request not in self._answers:  # A client that was restarted asks again.
            self._requests.put_nowait(request)
        return await asyncio.shield(self._answers[request])

    async def next_request(self) -> Request:
        return await self._requests.get()

    async def answer(self, request: Request, result: dict[str, Any]) -> None:
        self._answers[request].set_result(result)


class Client(Trainable):
    def step(self) -> dict[str, Any]:
        desk = ray.get_actor(self.config["desk"])
        return dict(ray.get(desk.ask.remote((self.config["number"], self.iteration))))

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any]:
        return {"rung": self.iteration}  # The real checkpoint is in the trial's folder.

    def load_checkpoint(self, checkpoint: Any) -> None:
        pass
