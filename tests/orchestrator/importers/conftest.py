import json
from dataclasses import dataclass

import pytest

from orchestrator.config.loading import load
from orchestrator.config.schema import Config
from orchestrator.importers.translation import import_job

CATALOGUE = {
    "faults": {"file_name": "faults.json"},
    "chats": {"file_name": "chats.jsonl", "formatting": "sharegpt", "num_samples": 30},
    "tickets": {
        "hf_hub_url": "acme/tickets",
        "subset": "2025",
        "split": "closed",
        "columns": {"prompt": "subject", "query": "body", "response": "fix"},
    },
    "spoken": {"file_name": "chats.jsonl", "formatting": "sharegpt", "tags": {"user_tag": "Q"}},
    "pairs": {"file_name": "faults.json", "ranking": True},
    "photos": {"file_name": "faults.json", "columns": {"images": "pictures"}},
    "prose": {"file_name": "faults.json", "columns": {"prompt": "text"}},
    "scripted": {"script_url": "loader"},
}


@dataclass
class Outcome:
    config: Config
    report: str

    @property
    def lost(self):
        """The part of the report that names what may change the result."""
        return self.report.partition("Not carried over:")[2].partition("Not carried over,")[0]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder as the other tools' users have it, while we stand in another."""
    folder = tmp_path / "project"
    (folder / "data").mkdir(parents=True)
    (folder / "jobs").mkdir()
    (folder / "data/dataset_info.json").write_text(json.dumps(CATALOGUE))
    (folder / "data/faults.json").touch()
    (folder / "data/chats.jsonl").touch()
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return folder


@pytest.fixture
def imported(project):
    """Through the printed text, saved in a third folder."""

    def run(text, name="job.yaml", workers=None):
        (project / "jobs" / name).write_text(text)
        result = import_job(str(project / "jobs" / name), workers)
        (saved := project.parent / "saved.yaml").write_text(result.with_comments())
        return Outcome(load(saved), "\n".join(result.report))

    return run
