"""Ray's Jobs API, over its REST endpoints.

Ray's own client waits for ever on a dead tunnel, and lets RAY_ADDRESS overrule the address that it
is given. The upload and the log download are undocumented; they are used here and nowhere else.
"""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from orchestrator import events
from orchestrator.addresses import is_loopback
from orchestrator.errors import InputError, RunFailed

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
CONNECT_SECONDS, ANSWER_SECONDS, TRANSFER_SECONDS = 10, 120, 24 * 3600
ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
HOW_TO_REACH = (
    "Forward the head's port 8265 with `ray dashboard FILE` or `kubectl port-forward`, "
    "or give --address."
)


class Unreachable(RunFailed):
    """The cluster did not answer, and may yet."""


def jobs_address(given: str | None) -> str:
    # RAY_ADDRESS may also name a head's own port, or be `local`; neither is meant for us.
    ray_address = os.environ.get("RAY_ADDRESS", "")
    text = (
        given
        or os.environ.get("RAY_API_SERVER_ADDRESS")
        or (ray_address if ray_address.startswith(("http://", "https://")) else DEFAULT_ADDRESS)
    )
    if any(mark in text for mark in "@?#"):
        raise InputError("--address: should hold no password or query. Set RAY_AUTH_TOKEN instead.")
    text = text if "://" in text else f"http://{text}"
    try:
        parts = urlsplit(text)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError(f"--address: {text} should be a dashboard's, such as {DEFAULT_ADDRESS}.")
    return text.rstrip("/")


def read_token() -> str | None:
    """From the places where Ray looks, in its order."""
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    path = Path(named or "~/.ray/auth_token").expanduser()
    token = os.environ.get("RAY_AUTH_TOKEN")
    try:
        if not token and (named or path.exists()):
            token = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"{path}: the token cannot be read ({error.strerror}).") from None
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"The token, in RAY_AUTH_TOKEN or {path}, should be one line of ASCII.")
    return token or None


class JobsApi:
    def __init__(self, address: str) -> None:
        self.address = address
        self._session = requests.Session()
        on_this_machine = is_loopback(urlsplit(address).hostname or "")
        self._session.trust_env = not on_this_machine  # No proxy can reach a forwarded port.
        try:
            answer = self._send("GET", "/api/version")
            if answer.status_code in (401, 403):
                answer = self._sign_in(on_this_machine)
            elif answer.ok and not on_this_machine:
                events.warn(f"{address} wants no token: whoever reaches it can run code there.")
            self.ray_version = str(answer.json()["ray_version"])
        except Unreachable as error:
            raise InputError(f"{error} {HOW_TO_REACH}") from None
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{address} answers, but is no Ray dashboard. {HOW_TO_REACH}"
            ) from None

    def upload(self, package: bytes) -> str:
        """Gives the URI of a working directory. The cluster keeps one copy of equal packages."""
        name = f"_ray_pkg_{hashlib.sha256(package).hexdigest()[:40]}.zip"
        if not self._send("GET", f"/api/packages/gcs/{name}").ok:
            answer = self._send("PUT", f"/api/packages/gcs/{name}", data=package)
            if answer.status_code == 413:
                raise InputError(
                    f"A proxy before {self.address} refuses an upload of {len(package) / 2**20:.1f} "
                    "MiB. Raise its limit, forward the port instead, or name the data by URI."
                )
            self._checked(answer)
        return f"gcs://{name}"

    def start(self, job: dict[str, Any]) -> str:
        return str(self._call("POST", "/api/jobs/", json=job).json()["submission_id"])

    def live_jobs(self) -> list[dict[str, Any]]:
        return [job for job in self._call("GET", "/api/jobs/").json() if job["status"] not in ENDED]

    def details(self, job: str) -> dict[str, Any]:
        return dict(self._call("GET", f"/api/jobs/{job}").json())

    def log(self, job: str) -> str:
        return str(self._call("GET", f"/api/jobs/{job}/logs").json()["logs"])

    def stop(self, job: str) -> None:
        self._call("POST", f"/api/jobs/{job}/stop")

    def log_file(self, node: str, name: str) -> Iterator[bytes]:
        """Any file in a node's log folder."""
        query = {"node_id": node, "filename": name, "lines": -1, "timeout": TRANSFER_SECONDS}
        with self._call("GET", "/api/v0/logs/file", params=query, stream=True) as answer:
            try:
                yield from answer.iter_content(2**20)
            except requests.RequestException:
                raise Unreachable(f"The connection to {self.address} broke.") from None

    def _sign_in(self, on_this_machine: bool) -> requests.Response:
        """Only a cluster that asks is sent the token."""
        remedy = "Put the cluster's in RAY_AUTH_TOKEN, or in ~/.ray/auth_token."
        if (token := read_token()) is None:
            raise InputError(f"{self.address} wants a token. {remedy}")
        if self.address.startswith("http://") and not on_this_machine:
            events.warn(f"The token goes to {self.address} unencrypted. Forward the port instead.")

        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers["Authorization"] = f"Bearer {token}"
            return request

        self._session.auth = sign  # A plain header would give way to ~/.netrc.
        answer = self._send("GET", "/api/version")
        if answer.status_code in (401, 403):
            raise InputError(f"{self.address} refuses this machine's token. {remedy}")
        return answer

    def _call(self, method: str, path: str, **options: Any) -> requests.Response:
        return self._checked(self._send(method, path, **options))

    def _send(self, method: str, path: str, **options: Any) -> requests.Response:
        # The first limit also covers sending the body.
        limits = (TRANSFER_SECONDS if "data" in options else CONNECT_SECONDS, ANSWER_SECONDS)
        try:
            return self._session.request(method, self.address + path, timeout=limits, **options)
        except requests.exceptions.SSLError:
            raise InputError(
                f"{self.address}: no trusted TLS connection can be made. For a private authority, "
                "set REQUESTS_CA_BUNDLE; for a forwarded port, write http://."
            ) from None
        except requests.RequestException:
            raise Unreachable(f"No Ray dashboard answers at {self.address}.") from None

    def _checked(self, answer: requests.Response) -> requests.Response:
        if answer.ok:
            return answer
        cause = (answer.text.strip().splitlines() or [answer.reason])[-1][:400]
        failure = Unreachable if answer.status_code >= 500 else RunFailed
        raise failure(f"{self.address} answered {answer.status_code}: {cause}")
