"""Each operation through each fault, with pyarrow's real clients: SeaweedFS is S3, and a mock is GCS."""

import gzip
import io
import random
import time
import uuid
from dataclasses import replace
from functools import partial

import pytest

from tests.support import gcs, s3
from tests.support.faulty import Answer, faulty_server, passing_on
from trainers.events import WorkerError
from trainers.job import ModelSpec
from trainers.storage import clients, stores
from trainers.storage.model_files import copy_from_store, folder_with_weights
from trainers.storage.outages import StoreDown, StoreRefused
from trainers.storage.stores import Store, cached_copy

CHUNK = 2**18
CONTENT = random.Random(0).randbytes(4 * CHUNK + 5)
LARGE = CONTENT * 21  # Three of S3's parts.
HASTY = gcs.HASTY | {
    "trainers.storage.stores.CHUNK_BYTES": CHUNK,
    "trainers.storage.clients.S3_PART_RETRIES": 2,
}
S3_CODES = {503: "SlowDown", 500: "InternalError", 429: "TooManyRequests", 403: "AccessDenied"}
only_gcs = pytest.mark.parametrize("server", ["gs"], indirect=True)
only_s3 = pytest.mark.parametrize("server", ["s3"], indirect=True)


@pytest.fixture(scope="module")
def gs_server():
    with faulty_server(gcs.Gcs()) as server, gcs.other_process(HASTY) as server.call:
        yield server


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    if s3.WEED is None:
        pytest.skip(s3.ABSENT)
    with (
        s3.s3_server(tmp_path_factory.mktemp("s3")) as real,
        faulty_server(passing_on(real.endpoint)) as server,
    ):
        server.call = lambda function, *arguments: function(*arguments)
        yield server


@pytest.fixture(params=["gs", "s3"])
def server(request, monkeypatch):
    server = request.getfixturevalue(f"{request.param}_server")
    server.mend()
    server.scheme = request.param
    monkeypatch.setenv(clients.ENDPOINTS[request.param][-1], server.endpoint)
    for name, value in HASTY.items():
        monkeypatch.setattr(name, value)
    return server


@pytest.fixture
def store(server):
    class Apart(Store):
        """Reads may seek, which on GCS takes another process than the server's."""

        def read(self, *arguments):
            return server.call(Store(self.uri, self.patience).read, *arguments)

        def read_parts(self, *arguments):
            return server.call(Store(self.uri, self.patience).read_parts, *arguments)

        def download(self, *arguments, **options):
            download = partial(Store(self.uri, self.patience).download, **options)
            return server.call(download, *arguments)

    store = Apart(f"{server.scheme}://bucket/{uuid.uuid4().hex}", patience=10)
    store.write("folder/file", CONTENT)
    server.mend()
    return store


def failure(server, status):
    def answer(_):
        if server.scheme == "s3":
            return Answer(status, {}, f"<Error><Code>{S3_CODES[status]}</Code></Error>".encode())
        return gcs.error(status) if status == 403 else gcs.outage(status)

    return answer


def is_read(request):
    is_s3 = "/storage/v1/" not in request.path
    return "alt=media" in request.path or (is_s3 and "Range" in request.headers)


def is_write(request):
    return request.method in ("PUT", "POST")


def start_of(request):
    return int(request.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])


def break_reads(server, at, then):
    """One read breaks off at that byte. `then` answers the first request for the rest."""
    state = {"cut": False, "answered": False}

    def fault(request):
        if not is_read(request) or state["answered"]:
            return None
        if server.scheme == "gs" and not state["cut"]:  # It is one request for the whole object.
            state["cut"] = True
            return replace(server.behind(request), cut_at=at)
        if server.scheme == "gs" or start_of(request) >= at:
            state["answered"] = True
            return then(request)
        return None

    server.fault = fault
    return state


def downloaded(store, folder, name="folder/file"):
    store.download(name, folder / "copy")
    return (folder / "copy").read_bytes()


def uploaded(store, folder, content=b"new"):
    (folder / "source").write_bytes(content)
    store.upload(folder / "source", "new")
    return store.read("new")


OPERATIONS = {
    "read": (lambda store, _: store.read("folder/file"), CONTENT),
    "read_parts": (
        lambda store, _: store.read_parts("folder/file", [9, 4 * CHUNK, 5 * CHUNK], 7),
        [CONTENT[9:16], CONTENT[-5:], b""],
    ),
    "download": (downloaded, CONTENT),
    "listing": (lambda store, _: list(store.listing()), ["folder/file"]),
    "entry": (lambda store, _: store.entry("folder/file").size, len(CONTENT)),
    "write": (lambda store, _: store.write("new", b"x") or store.read("new"), b"x"),
    "upload": (uploaded, b"new"),
    "delete": (lambda store, _: store.delete("folder/file") or store.listing(), {}),
    "delete_folder": (lambda store, _: store.delete_folder("folder") or store.listing(), {}),
}  # fmt: skip
STEPS = {
    "read": is_read, "read_parts": is_read, "download": is_read, "write": lambda r: r.method == "PUT",
    "delete": lambda r: r.method == "DELETE",
    "delete_folder": lambda r: r.method == "DELETE" or r.path.endswith("?delete"),
}  # fmt: skip
# At an operation's first request, and at the one that does its work.
CASES = [(name, False) for name in OPERATIONS] + [(name, True) for name in STEPS]


@pytest.mark.parametrize(("name", "midway"), CASES)
def test_an_outage_is_waited_out(server, store, tmp_path, name, midway):
    operation, result = OPERATIONS[name]
    met = server.fail(failure(server, 503), STEPS[name] if midway else lambda _: True, times=2)
    assert operation(store, tmp_path) == result
    assert len(met) == 2


@pytest.mark.parametrize(("name", "midway"), CASES)
def test_a_denial_is_not_waited_out(server, store, tmp_path, name, midway):
    met = server.fail(failure(server, 403), STEPS[name] if midway else lambda _: True)
    with pytest.raises(StoreRefused, match=f"{store.uri}: .*credentials"):
        OPERATIONS[name][0](store, tmp_path)
    assert len(met) <= 2
    assert not (tmp_path / "copy").exists() and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("status", [429, 500, 503])
def test_an_outage_that_outlasts_patience_is_said(server, store, status):
    server.fail(failure(server, status), is_read)
    with pytest.raises(StoreDown, match=f"{store.uri} does not answer"):
        Store(store.uri, 0.05).read("folder/file")


def test_what_is_absent_is_no_outage(server, store, tmp_path):
    hasty = Store(store.uri, 0)
    assert (hasty.read("no"), hasty.entry("no"), hasty.listing("no")) == (None, None, {})
    hasty.delete("no")
    hasty.delete_folder("no")
    with pytest.raises(StoreRefused):
        hasty.download_all("no", tmp_path / "no")
    with pytest.raises(StoreRefused):
        hasty.write("a//b", b"") if server.scheme == "s3" else Store("gs://no/run", 0).write(
            "a", b""
        )
    assert list(tmp_path.iterdir()) == []


def test_an_empty_file_goes_there_and_back(store, tmp_path):
    assert uploaded(store, tmp_path, b"") == downloaded(store, tmp_path, "new") == b""


def test_this_machines_faults_are_not_laid_on_the_store(store, tmp_path):
    with pytest.raises(FileNotFoundError):
        store.upload(tmp_path / "absent", "new")
    (tmp_path / ".copy.new").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        downloaded(store, tmp_path)


def test_a_late_fault_has_all_the_patience_and_the_download_goes_on_from_there(
    server, store, tmp_path
):
    def late(request):
        time.sleep(0.1)
        server.requests.clear()
        return failure(server, 503)(request)

    state = break_reads(server, 3 * CHUNK, late)
    assert downloaded(type(store)(store.uri, 0.05), tmp_path) == CONTENT
    starts = [start_of(r) for r in server.requests if is_read(r) and "Range" in r.headers]
    assert state["answered"] and min(starts) >= 2 * CHUNK


@pytest.mark.parametrize("new", [CONTENT[::-1], b"shorter", CONTENT * 2], ids=len)
@pytest.mark.parametrize("fails", [False, True])
def test_an_object_that_is_replaced_midway_is_never_mixed(server, store, tmp_path, new, fails):
    def replace_it(request):
        store.write("folder/file", new)
        return failure(server, 503)(request) if fails else None

    break_reads(server, 2 * CHUNK, replace_it)
    assert downloaded(store, tmp_path) == new


def test_an_object_that_is_deleted_midway_is_absent(server, store):
    break_reads(server, 2 * CHUNK, lambda _: store.delete("folder/file"))
    assert store.read("folder/file") is None


def test_a_copy_goes_on_from_where_an_earlier_process_gave_up(server, store):
    files = store.listing()
    break_reads(server, 3 * CHUNK, failure(server, 503))
    with pytest.raises(StoreDown):
        cached_copy(Store(store.uri, 0), files, files)
    server.mend()
    assert (cached_copy(store, files, files) / "folder/file").read_bytes() == CONTENT
    assert min(start_of(r) for r in server.requests if "Range" in r.headers) >= 2 * CHUNK


@pytest.mark.parametrize("new", [CONTENT[::-1], b"shorter"], ids=len)
def test_a_copy_holds_only_the_version_that_it_is_named_after(store, new):
    files = {n: e._replace(modified=e.modified - 60 * 10**9) for n, e in store.listing().items()}
    store.write("folder/file", new)
    with pytest.raises(StoreRefused, match="folder/file changed while it was copied"):
        cached_copy(store, files, files)
    assert list((stores.copy_folder(store, files) / "folder").iterdir()) == []


def test_a_curve_that_grows_faster_than_it_is_read_is_still_read(server, store):
    lines = [b"{}\n"]
    store.write("metrics.jsonl", lines[0])
    files = store.listing()

    def grow(request):
        answer = server.behind(request)
        lines.append(b"{}\n")
        store.write("metrics.jsonl", b"".join(lines))
        return answer

    server.fail(grow, is_read)
    copy = cached_copy(store, files, ["metrics.jsonl"], live=True)
    assert (copy / "metrics.jsonl").read_bytes() == lines[0]


def test_a_worker_fetches_nothing_of_a_model_that_has_changed(server, store):
    store.write("config.json", b"{}")
    store.write("model.safetensors", b"old")
    spec = ModelSpec(copy_from_store(store.uri, weights=False), uri=store.uri)
    store.write("model.safetensors", b"newer")
    server.mend()
    with pytest.raises(WorkerError, match="has changed since this command began"):
        folder_with_weights(spec)
    assert not any(map(is_read, server.requests))


@only_gcs
def test_bytes_that_fail_their_checksum_are_not_kept(server, store, tmp_path):
    def spoil(request):
        answer = server.behind(request)
        return replace(answer, body=b"?" + answer.body[1:])

    store.write("folder/file", two_chunks := CONTENT[: gcs.CHECKSUMMED_BYTES])
    met = server.fail(spoil, is_read, times=1)
    assert downloaded(store, tmp_path) == two_chunks and met


@only_gcs
def test_an_object_that_gcs_unpacks_arrives_whole(store):
    path, text = f"{store.uri.removeprefix('gs://')}/rows", b"a row\n" * CHUNK
    files = clients.client("gs", "bucket")
    with files.open_output_stream(path, metadata={"Content-Encoding": "gzip"}) as stream:
        stream.write(gzip.compress(text))
    copy = cached_copy(store, store.listing(), ["rows"])
    assert (copy / "rows").read_bytes() == store.read("rows") == text


def is_part(request):
    return request.method == "PUT" and len(request.body) > 1000


def test_one_failed_part_does_not_start_a_large_upload_over(server, store, tmp_path):
    met = server.fail(failure(server, 503), is_part, times=1, after=1)
    assert uploaded(Store(store.uri, 0), tmp_path, LARGE) == LARGE
    assert sum(len(r.body) for r in server.requests if is_part(r)) < 1.6 * len(LARGE) and met


def test_an_upload_that_the_store_has_lost_starts_over(server, store, tmp_path):
    lost = Answer(404, {}, b"<Error><Code>NoSuchUpload</Code></Error>")
    met = server.fail(lost if server.scheme == "s3" else gcs.error(404), is_part, times=1, after=1)
    assert uploaded(store, tmp_path, LARGE) == LARGE and met


def test_an_upload_that_fails_leaves_the_old_object(server, store, tmp_path):
    (tmp_path / "source").write_bytes(LARGE)
    server.fail(failure(server, 403), is_part, after=1)
    with pytest.raises(StoreRefused):
        store.upload(tmp_path / "source", "folder/file")
    assert store.read("folder/file") == CONTENT


def test_an_interrupted_upload_leaves_no_shorter_object(store):
    class Interrupted(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise KeyboardInterrupt
            return super().read(size)

    source = type("Source", (), {"open": lambda *_: Interrupted(LARGE)})()
    with pytest.raises(KeyboardInterrupt):
        store.upload(source, "new")
    assert store.entry("new") is None


@only_s3
def test_an_upload_reads_no_further_ahead_than_its_window(server, store, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "UNSENT_BYTES", 10 * 2**20)
    file, read_by_then = io.BytesIO(LARGE), []

    def slowly(_):
        time.sleep(0.2)
        read_by_then.append(file.tell())

    server.fail(slowly, is_part, times=1)
    store.upload(type("Source", (), {"open": lambda *_: file})(), "new")
    assert read_by_then == [10 * 2**20]


@only_gcs
def test_a_folder_goes_though_one_of_its_files_went_first(server, store):
    for name in "abcd":
        store.write(f"folder/{name}", b"")
    answers = {"%2Fa": lambda request: server.behind(request) and gcs.error(404)}
    answers["%2Fb"] = failure(server, 503)

    def fault(request):
        key = next((key for key in list(answers) if f"folder{key}" in request.path), None)
        return answers.pop(key)(request) if key and request.method == "DELETE" else None

    server.fault = fault
    store.delete_folder("folder")
    assert store.listing() == answers == {}
