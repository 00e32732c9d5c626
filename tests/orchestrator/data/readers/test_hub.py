import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from orchestrator import InputError
from tests.support.templates import numbered

COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback, with one dataset. Gives the names of the files that were downloaded."""
    files = {
        name: "".join(json.dumps(row) + "\n" for row in numbered(name, 2)).encode()
        for name in (
            *("en/a-0.jsonl", "en/a-1.jsonl", "en/a-test.jsonl", "en/b.jsonl"),
            *("de/train.jsonl", "de/dev.jsonl", "de/train_test.jsonl"),
        )
    }
    english = [{"split": "train", "path": "en/a-*"}, {"split": "extra", "path": ["**/b.jsonl"]}]
    configs = [
        {"config_name": "en", "data_files": english},
        {"config_name": "de", "data_dir": "de"},
    ]
    siblings = [{"rfilename": name} for name in ("README.md", *files)]
    info = {"id": "org/set", "sha": COMMIT, "siblings": siblings, "cardData": {"configs": configs}}
    pages = {f"/datasets/org/set/resolve/{COMMIT}/{name}": body for name, body in files.items()}
    pages["/api/datasets/org/set"] = json.dumps(info).encode()
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = pages.get(self.path.partition("?")[0], b"")
            self.send_response(200 if body else 404)
            self.send_header("X-Error-Code", "" if body else "RepoNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{abs(hash(body))}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            downloads.extend(self.path.split(f"{COMMIT}/")[1:])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for name in ("HUGGINGFACE_CO_URL_TEMPLATE", "ENDPOINT"):
            monkeypatch.setattr(
                constants, name, getattr(constants, name).replace(constants.ENDPOINT, address)
            )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield downloads
        server.shutdown()


def test_a_hub_dataset_by_subset_and_split_and_then_offline(prepare, hub, monkeypatch, capsys):
    english, german = ({"hub": "org/set", "subset": name} for name in ("en", "de"))
    _, prompts = prepare(
        train={**english, "rows": 1}, validation=german, test={**english, "split": "extra"}
    )
    assert prompts["train"] == ["en/a-0.jsonl 0"]
    assert hub == ["en/a-0.jsonl", "de/dev.jsonl", "en/b.jsonl"]
    assert "another split in org/set: en/a-test.jsonl" in capsys.readouterr().out
    assert prepare(train=german)[1]["train"] == ["de/train.jsonl 0", "de/train.jsonl 1"]
    for source, message in [
        ({"hub": "org/set"}, "needs `subset`, one of en, de"),
        ({**english, "split": "train[:5]"}, "one of train, extra; `rows`"),
        ({"hub": "org/absent"}, "no dataset on the hub"),
    ]:
        with pytest.raises(InputError, match=message):
            prepare(train=source)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(prepare(train={**english, "rows": 2})[1]["train"]) == 2
    assert "using the cached copy of org/set" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"en/a-1.jsonl of org/set could not be downloaded"):
        prepare(train=english)
