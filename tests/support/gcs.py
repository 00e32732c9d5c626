"""As much of Google Cloud Storage's JSON API as pyarrow's client uses, in memory."""

import base64
import gzip
import importlib
import itertools
import json
import multiprocessing
import os
import re
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support.faulty import Answer

OBJECTS = re.compile(r"(/upload)?/storage/v1/b/([^/]+)/o(?:/(.+))?")
PAGE = 3
CHECKSUMMED_BYTES = 300_000  # Python is slow at it.
RETRY_SECONDS = 0.05
HASTY = {
    "trainers.storage.outages.FIRST_PAUSE": 0.01,
    "trainers.storage.clients.GCS_SECONDS": RETRY_SECONDS,
}


def error(status, message="As the test asked"):
    return Answer(status, {}, json.dumps({"error": {"code": status, "message": message}}).encode())


def outage(status=503):
    """It comes when a `HASTY` client's own retries are over, so that ours are tested."""
    time.sleep(RETRY_SECONDS)
    return error(status)


@cache
def _crc_of_byte(byte):
    for _ in range(8):
        byte = (byte >> 1) ^ (0x82F63B78 * (byte & 1))
    return byte


def crc32c(content):
    crc = 0xFFFFFFFF
    for byte in content:
        crc = (crc >> 8) ^ _crc_of_byte((crc ^ byte) & 0xFF)
    return base64.b64encode((crc ^ 0xFFFFFFFF).to_bytes(4)).decode()


class Gcs:
    """It has the bucket `bucket`."""

    def __init__(self):
        self._objects, self._sessions, self._numbers = {}, {}, itertools.count(1)

    def __call__(self, request):
        url = urlsplit(request.path)
        query = dict(parse_qsl(url.query))
        if not (found := OBJECTS.fullmatch(url.path)):  # As to a role for a bucket's objects.
            return error(403, "The caller does not have storage.buckets.get access.")
        if found[2] != "bucket":
            return error(404, "The specified bucket does not exist.")
        if "upload_id" in query:
            return self._take_part(self._sessions[query["upload_id"]], request)
        if found[1]:
            about = json.loads(request.body or "{}")
            self._sessions[key := str(next(self._numbers))] = {
                "about": {"name": query.get("name"), **about},
                "content": b"",
            }
            place = (
                f"http://{request.headers['Host']}{url.path}?uploadType=resumable&upload_id={key}"
            )
            return Answer(200, {"Location": place})
        if found[3] is None:
            return self._list(query)
        about, content = self._objects.get(name := unquote(found[3]), (None, b""))
        if not about or query.get("generation", about["generation"]) != about["generation"]:
            return error(404, f"No such object: bucket/{name}")
        if request.method == "DELETE":
            del self._objects[name]
            return Answer(204)
        if query.get("alt") == "media":
            return self._media(about, content, request.headers.get("Range"))
        return Answer(200, {}, json.dumps(about).encode())

    def _list(self, query):
        prefix, after = query.get("prefix", ""), query.get("pageToken", "")
        names = sorted(n for n in list(self._objects) if n.startswith(prefix) and n > after)
        page = {"items": [self._objects[name][0] for name in names[:PAGE]]}
        page |= {"nextPageToken": names[PAGE - 1]} if names[PAGE:] else {}
        return Answer(200, {}, json.dumps(page).encode())

    def _media(self, about, content, span):
        headers = {"x-goog-generation": about["generation"]}
        if about.get("contentEncoding") == "gzip":
            headers["x-guploader-response-body-transformations"] = "gunzipped"
            return Answer(200, headers, gzip.decompress(content))
        if not span:
            if len(content) <= CHECKSUMMED_BYTES:
                headers["x-goog-hash"] = f"crc32c={crc32c(content)}"
            return Answer(200, headers, content)
        first, last = span.removeprefix("bytes=").split("-")
        if not (part := content[int(first) : int(last) + 1 if last else None]):
            return error(416)
        headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
        return Answer(206, headers, part)

    def _take_part(self, session, request):
        first, total = re.match(r"bytes (\d+|\*).*/(.+)", request.headers["Content-Range"]).groups()
        if first != "*":
            session["content"] = session["content"][: int(first)] + request.body
        size, about = len(session["content"]), session["about"]
        if total == str(size) and "generation" not in about:
            now = datetime.now(UTC).isoformat()
            about |= {"bucket": "bucket", "size": str(size), "timeCreated": now, "updated": now}
            about["generation"] = str(next(self._numbers))
            self._objects[about["name"]] = about, session["content"]
        if "generation" in about:
            return Answer(200, {}, json.dumps(about).encode())
        return Answer(308, {"Range": f"bytes=0-{size - 1}"} if size else {})


def _call(constants, emulator, function, arguments):
    os.environ["STORAGE_EMULATOR_HOST"], os.environ["RAYSFT_CACHE"] = emulator
    for name, value in constants.items():
        module, _, attribute = name.rpartition(".")
        setattr(importlib.import_module(module), attribute, value)
    return function(*arguments)


@contextmanager
def other_process(constants):
    """pyarrow holds the GIL as it opens a seekable GCS file, so a server in its process would never
    answer. Gives a way to call a function elsewhere, with the product's `constants` changed."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:

        def call(function, *arguments):
            emulator = os.environ["STORAGE_EMULATOR_HOST"], os.environ["RAYSFT_CACHE"]
            return pool.apply(_call, (constants, emulator, function, arguments))

        yield call
