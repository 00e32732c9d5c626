"""A real S3 server on loopback: SeaweedFS."""

import json
import os
import random
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from trainers.storage.stores import Store, StoreDown, StoreRefused

ROOT = Path(__file__).parents[2]
WEED = shutil.which("weed", path=os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]]))
ABSENT = "needs SeaweedFS's `weed` on PATH or in .tools/bin; .ci/run installs it"
KEY, SECRET = "test-key", "planted-store-secret"
PORTS = [
    f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


def _free_ports():
    """Above those of Ray's workers, and below those that the system hands to any new connection."""
    for port in random.SystemRandom().sample(range(20_000, 32_000), 200):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


class Server:
    def __init__(self, folder):
        self._folder = folder
        self._ports = dict(zip(PORTS, _free_ports(), strict=False))
        self.endpoint = f"http://127.0.0.1:{self._ports['-s3.port']}"
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        (folder / "s3.json").write_text(
            json.dumps({"identities": [{**user, "actions": ["Admin"]}]})
        )

    def start(self):
        command = [
            WEED, "server", "-ip=127.0.0.1", "-dir=.", "-s3", "-s3.config=s3.json",
            "-s3.port.iceberg=0", "-master.telemetry=false", "-master.peers=none",
            "-master.volumeSizeLimitMB=64", "-volume.max=64", "-volume.minFreeSpace=1MiB",
            *(f"{flag}={port}" for flag, port in self._ports.items()),
        ]  # fmt: skip
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        from pyarrow.fs import S3FileSystem

        files = S3FileSystem(
            endpoint_override=self.endpoint, region="us-east-1", allow_bucket_creation=True
        )
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(OSError, StoreDown, StoreRefused):
                files.create_dir("bucket")
                return Store("s3://bucket", 0).write(".up", bytes(10_000))
            time.sleep(0.2)
        raise RuntimeError((self._folder / "log").read_text()[-2000:])

    def stop(self):
        self._process.kill()
        self._process.wait()


@contextmanager
def s3_server(folder):
    """It has the bucket `bucket`. Ray nodes that are started within reach it."""
    server = Server(folder)
    settings = {
        "AWS_ENDPOINT_URL": server.endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with mock.patch.dict(os.environ, settings):
        os.environ.pop("AWS_ENDPOINT_URL_S3", None)
        try:
            server.start()
            yield server
        finally:
            server.stop()


def put_folder(folder, uri):
    for path in filter(Path.is_file, folder.rglob("*")):
        Store(uri).upload(path, path.relative_to(folder).as_posix())
    return uri
