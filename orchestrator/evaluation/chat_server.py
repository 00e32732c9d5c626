"""A client for the chat completions of an OpenAI-compatible server."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit

import requests

from orchestrator.addresses import is_loopback
from orchestrator.errors import InputError
from orchestrator.wording import printable

Cause = Literal["rate_limited", "timed_out", "unreadable", "failed"]
Item = TypeVar("Item")
Value = TypeVar("Value")
PAUSES, LONGEST_PAUSE, LISTING_SECONDS = (1, 4, 15), 60, 30
BUSY = (429, 502, 503, 529)


class NoReply(Exception):
    def __init__(self, cause: Cause, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.cause, self.status = cause, status


@dataclass(frozen=True)
class Reply:
    text: str
    calls: list[dict[str, Any]]
    cut_off: bool
    prompt_tokens: int | None


class ChatServer:
    def __init__(self, url: str, key_variable: str, timeout: float) -> None:
        url = url.rstrip("/").removesuffix("/chat/completions")
        self.url, self._timeout = url if urlsplit(url).path else f"{url}/v1", timeout
        self._key, self._variable = os.environ.get(key_variable, "").strip(), key_variable
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{key_variable} holds characters that no key has. Set it again.")

    def choose_model(self, key: str, preferred: str = "") -> str:
        """The one that the server has. `key` is what would name another."""
        try:
            names = [
                str(one["id"]) for one in self._request("models", None, LISTING_SECONDS)["data"]
            ]
        except (NoReply, LookupError, TypeError) as error:
            raise InputError(f"{self.url} does not list its models: {error}") from None
        if preferred in names or len(names) == 1:
            return preferred if preferred in names else names[0]
        raise InputError(
            f"{self.url} has {', '.join(names[:20]) or 'no model'}. Name one with {key}."
        )

    def complete(self, body: dict[str, Any]) -> Reply:
        found = self._request("chat/completions", body, self._timeout)
        try:
            message, ending = (found["choices"][0].get(key) for key in ("message", "finish_reason"))
            text, tokens = (
                message.get("content") or "",
                (found.get("usage") or {}).get("prompt_tokens"),
            )
            return Reply(
                text + "", list(message.get("tool_calls") or ()), ending == "length", tokens
            )
        except (LookupError, TypeError, AttributeError):
            raise NoReply("unreadable", "its reply is no chat completion.") from None

    def _request(self, path: str, body: dict[str, Any] | None, timeout: float) -> Any:
        for pause in (*PAUSES, None):
            response = self._send(path, body, timeout)
            if response.status_code not in BUSY or pause is None:
                break
            asked = response.headers.get("Retry-After", "")
            time.sleep(min(int(asked), LONGEST_PAUSE) if asked.isdecimal() else pause)
        if (status := response.status_code) in (401, 403):
            raise NoReply("failed", f"it refuses the key ({status}). Set {self._variable}.", status)
        if status != 200:
            said = response.text.replace(self._key, "...") if self._key else response.text
            told = f"it answers {status}: {printable(' '.join(said.split()))[:200]}"
            raise NoReply("rate_limited" if status == 429 else "failed", told, status)
        try:
            return response.json()
        except (ValueError, RecursionError):
            raise NoReply("unreadable", "its reply is no JSON.") from None

    def _send(self, path: str, body: dict[str, Any] | None, timeout: float) -> requests.Response:
        with requests.Session() as session:
            session.trust_env = not is_loopback(urlsplit(self.url).hostname or "")
            try:
                return session.request(
                    "GET" if body is None else "POST",
                    f"{self.url}/{path}",
                    json=body,
                    headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                    timeout=timeout,
                    allow_redirects=False,
                )
            except requests.Timeout:
                raise NoReply("timed_out", f"it did not reply in {timeout:g} s.") from None
            except requests.RequestException:
                raise NoReply("failed", "it cannot be reached. Check the address.") from None


def in_parallel(ask: Callable[[Item], Value], items: Iterable[Item], most: int) -> Iterator[Value]:
    """In order. After an error or Ctrl-C, what has not begun is dropped."""
    threads = ThreadPoolExecutor(most)
    try:
        yield from threads.map(ask, items)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
