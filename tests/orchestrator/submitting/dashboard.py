"""Stands in for Ray's dashboard, to play endings that a real cluster would take minutes over."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata

from orchestrator.submitting.archive import pack_run
from orchestrator.submitting.fetching import READY

DROP = "drop the connection"


class Dashboard(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.token = "the-cluster-token"
        self.version = metadata.version("ray")
        self.packages, self.jobs, self.stopped, self.headers_seen = {}, [], [], []
        self.log_file = b""
        self.moments = [{"status": "SUCCEEDED", "logs": ""}]
        """What each look at a job finds. The last one stays."""
        self.now = None


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server, given = self.server, self.headers.get("Authorization")
        server.headers_seen.append(given)
        if server.token and given != f"Bearer {server.token}":
            return self._answer(403 if given else 401)
        match self.command, self.path.partition("?")[0].split("/")[2:]:
            case "GET", ["version"]:
                self._answer(200, {"ray_version": server.version})
            case "GET", ["packages", "gcs", name]:
                self._answer(200 if name in server.packages else 404)
            case "PUT", ["packages", "gcs", name]:
                server.packages[name] = body
                self._answer(200)
            case "POST", ["jobs", ""]:
                server.jobs.append({"submission_id": "unnamed", **json.loads(body)})
                self._answer(200, server.jobs[-1])
            case "GET", ["jobs", ""]:
                self._answer(200, [job | {"status": "RUNNING"} for job in server.jobs])
            case "GET", ["jobs", job]:
                moment = server.moments.pop(0) if server.moments[1:] else server.moments[0]
                if moment != DROP:
                    server.now = moment
                    self._answer(200, {"submission_id": job, "driver_node_id": "head", **moment})
            case "GET", ["jobs", _, "logs"]:
                self._answer(200, server.now)
            case "POST", ["jobs", job, "stop"]:
                server.stopped.append(job)
                self._answer(200)
            case "GET", ["v0", "logs", "file"]:
                self._answer(200, server.log_file)
            case _:
                self._answer(404)

    do_POST = do_PUT = do_GET

    def _answer(self, status, content=b""):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())


def running(logs):
    return {"status": "RUNNING", "logs": logs}


def offer_run(dashboard, folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    pack_run(folder, archive := folder.with_suffix(".tar"))
    dashboard.log_file = archive.read_bytes()
    offer = json.dumps({"file": "run.tar", "bytes": len(dashboard.log_file)})
    dashboard.moments = [running(f"{READY}{offer}\n")]
