"""Stand-ins, on loopback, for a cloud's metadata server, the model hub and a served model."""

import base64
import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class MockServer:
    """`answer(method, path, headers)` gives a status, a body and perhaps headers.

    The request's body is the payload of its headers.
    """

    def __enter__(self):
        mock, self.requests, self.closed = self, [], threading.Event()

        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                mock.requests.append((self.command, self.path))
                self.headers.set_payload(self.rfile.read(int(self.headers["Content-Length"] or 0)))
                status, body, *extra = mock.answer(self.command, self.path, self.headers)
                body = body.encode() if isinstance(body, str) else body
                with suppress(OSError):  # The client may have been killed.
                    self.send_response(status)
                    for name, value in {"Content-Length": len(body), **dict(*extra)}.items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    self.wfile.write(b"" if self.command == "HEAD" else body)

            do_GET = do_PUT = do_POST = do_HEAD = respond

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()


class Metadata(MockServer):
    """All three clouds' servers, each as strict about headers as the real one."""

    def __init__(self):
        self.notice, self.token = False, "first"

    def answer(self, method, path, headers):
        if (method, path) == ("PUT", "/latest/api/token"):
            return (
                (200, self.token) if headers["X-aws-ec2-metadata-token-ttl-seconds"] else (400, "")
            )
        if path == "/latest/meta-data/spot/instance-action":
            if headers["X-aws-ec2-metadata-token"] != self.token:
                return 401, ""
            action = {"action": "terminate", "time": "2030-01-01T00:02:00Z"}
            return (200, json.dumps(action)) if self.notice else (404, "")
        if path == "/computeMetadata/v1/instance/preempted":
            known = headers["Metadata-Flavor"] == "Google"
            return (200, "TRUE" if self.notice else "FALSE") if known else (403, "")
        if headers["Metadata"] != "true" or "api-version=" not in path:
            return 400, ""
        if path.startswith("/metadata/instance/compute/name?"):
            return 200, "pool_1"
        events = [("Preempt", "pool_11"), ("Freeze", "pool_1")]
        events += [("Preempt", "pool_1")] * self.notice
        listed = [{"EventType": kind, "Resources": [name]} for kind, name in events]
        return 200, json.dumps({"DocumentIncarnation": 1, "Events": listed})


class Hub(MockServer):
    """Serves a folder as every model. `hold(name)` is called before a file's bytes are sent."""

    COMMIT = "a" * 40

    def __init__(self, folder, hold=lambda _name: None):
        self._files, self.hold = {f.name: f.read_bytes() for f in folder.iterdir()}, hold

    def answer(self, method, path, _headers):
        path = urlsplit(path).path
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(body), "oid": _digest(body)}
                for name, body in self._files.items()
            ]
            return 200, json.dumps(entries)
        if path.startswith("/api/models/"):
            files = [{"rfilename": name} for name in self._files]
            return 200, json.dumps({"id": "org/tiny", "sha": self.COMMIT, "siblings": files})
        if (name := path.rpartition("/")[2]) not in self._files:
            return 404, "", {"X-Error-Code": "EntryNotFound"}
        if method == "GET":
            self.hold(name)
        body = self._files[name]
        return 200, body, {"ETag": f'"{_digest(body)}"', "X-Repo-Commit": self.COMMIT}


def _digest(body):
    return hashlib.sha1(body).hexdigest()


class ChatModel(MockServer):
    """An OpenAI-compatible server. `reply(body)` gives a text, a choice with its usage, or a status."""

    def __init__(self, reply, models=("only",)):
        self._reply, self._models, self.bodies, self.keys = reply, models, [], set()

    def answer(self, method, path, headers):
        self.keys.add(headers["Authorization"])
        if (method, path) == ("GET", "/v1/models"):
            return 200, json.dumps({"data": [{"id": name} for name in self._models]})
        self.bodies.append(body := json.loads(headers.get_payload(decode=True)))
        if isinstance(reply := self._reply(body), int):
            return reply, f"Refused {headers['Authorization']}", {"Retry-After": 0}
        choice = {"message": {"content": reply}} if isinstance(reply, str) else reply
        return 200, json.dumps({"choices": [choice], "usage": choice.get("usage")})


class WritableHub(MockServer):
    """Holds one repository, as far as a push needs it."""

    def __init__(self, private=None):
        self.private, self.files = private, {}

    def answer(self, method, path, headers):
        path, body = urlsplit(path).path, headers.get_payload(decode=True)
        if headers["Authorization"] != "Bearer may-write":
            return 401, ""
        if path == "/api/repos/create":
            self.private = (
                json.loads(body).get("visibility") == "private"
                if self.private is None
                else self.private
            )
            return 200, json.dumps({"url": f"{self.url}/me/tuned"})
        if path.endswith(("whoami-v2", "validate-yaml")):
            return 200, json.dumps({"name": "me"})
        if self.private is None:
            return 404, "", {"X-Error-Code": "RepoNotFound"}
        if "/preupload/" in path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, json.dumps({"files": [f | modes for f in json.loads(body)["files"]]})
        if "/commit/" in path:
            for entry in map(json.loads, body.splitlines()):
                if entry["key"] == "file":
                    self.files[entry["value"]["path"]] = base64.b64decode(entry["value"]["content"])
                elif entry["key"] == "deletedFile":
                    del self.files[entry["value"]["path"]]
            return 200, json.dumps({"commitUrl": f"{self.url}/me/tuned/commit/a", "commitOid": "a"})
        if "/tree/" in path:
            listed = [{"type": "file", "path": name, "size": 1, "oid": "a"} for name in self.files]
            return 200, json.dumps(listed)
        return 200, json.dumps({"id": "me/tuned", "private": self.private, "sha": "a"})
