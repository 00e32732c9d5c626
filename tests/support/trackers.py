"""Reads back what the trackers wrote, starts MLflow's server, and stands in for SwanLab's."""

import json
import os
import socket
import struct
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

KEY = "planted-key-5c1e0d7a"


class OfflineRun:
    """The one run in a `swanlab` folder."""

    def __init__(self, folder):
        from swanlab.proto.swanlab.record.v1.record_pb2 import Record
        from swanlab.proto.swanlab.run.v1.run_pb2 import RunState
        from swanlab.sdk.internal.core_python.store import DataStoreReader

        (file,) = folder.glob("swanlab/run-*/*.swanlab")
        reader = DataStoreReader()
        reader.open(file)
        self.points, self.state = defaultdict(list), None
        for record in map(Record.FromString, reader):
            if record.HasField("start"):
                self.start = record.start
            elif record.HasField("finish"):
                self.state = RunState.Name(record.finish.state).removeprefix("RUN_STATE_")
            elif record.HasField("scalar"):
                self.points[record.scalar.key].append(
                    (record.scalar.step, record.scalar.value.number)
                )
        reader.close()
        stored = yaml.safe_load((file.parent / "files" / "config.yaml").read_text())
        self.config = {key: entry["value"] for key, entry in stored.items()}


def tensorboard_points(folder):
    """Every event of every file, so that a step that was written twice shows twice."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    points = defaultdict(list)
    for file in sorted(folder.glob("tensorboard/*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                points[value.tag].append((event.step, value.simple_value))
    return points


class SwanLabServer(ThreadingHTTPServer):
    """As much of the API as a run needs, by what the client's source expects of it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.keys, self.runs, self.points = [], {}, defaultdict(list)
        self.fault = None
        """`login` and `upload` are refused; with `hang`, uploads get no answer."""
        self.ended = threading.Event()

    def answer(self, path, body, key):
        if path.endswith("/login/api_key"):
            self.keys.append(key)
            if self.fault == "login":
                return 401, {"code": 401, "message": f"unknown key {key}"}
            user = {"username": "ada"}
            return 200, {"sid": "s", "expiredAt": "2999-01-01T00:00:00.000Z", "userInfo": user}
        if path.endswith("/project/ada/raysft"):
            project = {"name": "raysft", "cuid": "p", "path": "/ada/raysft", "version": 1}
            return 200, project | {"group": {"username": "ada"}, "_count": {"experiments": 0}}
        if path.endswith("/experiment"):
            status = 200 if body["cuid"] in self.runs else 201
            self.runs[body["cuid"]] = body
            return status, body
        if "/summaries/" in path:
            last = [{"key": key, "step": found[-1][0]} for key, found in self.points.items()]
            return 200, {"scalar": last}
        if path.endswith("/house/metrics") and body["type"] == "scalar":
            if self.fault == "hang":
                self.ended.wait()
            if self.fault:
                return 403, {"code": 403, "message": "over quota"}
            for point in body["metrics"]:
                self.points[point["key"]].append((point["index"], point["data"]))
        return 200, {}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        path, key = self.path.partition("?")[0], self.headers.get("authorization")
        status, document = self.server.answer(path, body, key)
        if not self.server.ended.is_set():
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def swanlab_server():
    with SwanLabServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()


class WandbRun:
    """The one offline run in a `wandb` folder."""

    def __init__(self, folder):
        from wandb.proto.wandb_internal_pb2 import Record

        (file,) = folder.glob("wandb/offline-run-*/*.wandb")
        self.points, self.summary, self.exit_code = defaultdict(list), {}, None
        for record in map(Record.FromString, _leveldb_records(file.read_bytes())):
            if record.HasField("run"):
                self.start = record.run
            elif record.HasField("exit"):
                self.exit_code = record.exit.exit_code
            elif record.HasField("summary"):
                self.summary |= _items(record.summary.update)
            elif record.HasField("history"):
                for key, value in _items(record.history.item).items():
                    self.points[key].append((record.history.step.num, value))


def _items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _leveldb_records(data, block=2**15, header=7):
    """A record may come in pieces, each with a checksum, a length and a kind."""
    place, parts = header, b""
    while place + header <= len(data):
        if block - place % block < header:
            place += block - place % block
        _, length, kind = struct.unpack_from("<IHB", data, place)
        parts += data[place + header : (place := place + header + length)]
        if kind in (1, 4):
            yield parts
            parts = b""


@contextmanager
def mlflow_server(folder):
    """MLflow's own server and its SQL store. Gives its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    store = {
        "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/mlflow.db",
        "_MLFLOW_SERVER_ARTIFACT_ROOT": str(folder),
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    program = f"from mlflow.server import app; app.run('127.0.0.1', {port})"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [sys.executable, "-c", program], cwd=folder, env=os.environ | store, **quiet
    ) as server:
        try:
            while socket.socket().connect_ex(("127.0.0.1", port)):
                assert server.poll() is None
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()
