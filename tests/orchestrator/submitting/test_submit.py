import json
import socket
import subprocess
import sys
import zipfile
from io import BytesIO
from pathlib import Path

import pytest
import yaml

from orchestrator.cli.handover import pack_run
from orchestrator.submitting import following
from orchestrator.submitting.fetching import READY
from orchestrator.submitting.jobs_api import DEFAULT_ADDRESS, jobs_address
from tests.orchestrator.submitting.dashboard import DROP
from tests.support.cli import raysft

pytestmark = pytest.mark.usefixtures("laptop", "dashboard")


@pytest.fixture
def submit(capsys):
    return lambda *arguments: raysft(capsys, "submit", "job.yaml", *arguments)


def running(logs):
    return {"status": "RUNNING", "logs": logs}


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ({"status": "SUCCEEDED", "driver_exit_code": 0}, 0, ""),
        ({"status": "FAILED", "driver_exit_code": 1}, 1, ""),
        ({"status": "FAILED", "driver_exit_code": 2}, 2, ""),
        ({"status": "FAILED", "driver_exit_code": -9}, 137, "ended with status -9"),
        ({"status": "FAILED", "message": "no disk"}, 1, "no disk"),
        ({"status": "STOPPED"}, 1, "was stopped"),
    ],
)
def test_the_exit_status_is_the_jobs(submit, dashboard, ending, status, said):
    dashboard.moments = [ending | {"logs": "last words"}]
    result = submit()
    assert (result.status, "last words" in result.out, said in result.out) == (status, True, True)


def test_each_line_is_shown_once_and_as_text_though_the_tunnel_drops(submit, dashboard):
    whole = {"status": "SUCCEEDED", "logs": "one\ntwo\n\x1b[2J[red]three\n"}
    dashboard.moments = [running(""), running("one\ntw"), DROP, DROP, running("one\ntwo\n"), whole]
    lines = submit().out.splitlines()
    assert [lines[-4], *lines[-2:]] == ["one", "two", r"\x1b[2J[red]three"]
    assert "trying again" in lines[-3]


def test_a_cluster_that_stays_away_is_given_up_on(submit, dashboard, monkeypatch):
    monkeypatch.setattr(following, "PATIENCE_SECONDS", 0.05)
    dashboard.moments = [DROP]
    result = submit()
    assert (result.status, "may still be running" in result.err) == (1, True)


def test_ctrl_c_leaves_the_job_running(submit, dashboard, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(following, "log_lines", interrupt)
    result = submit()
    assert (result.status, dashboard.stopped, "ray job stop" in result.out) == (130, [], True)


def test_the_same_command_joins_a_live_job_and_another_is_refused(submit, dashboard):
    assert submit("--detach").status == 0
    assert dashboard.now is None
    assert "already running" in submit().out
    changed = submit("train.lr=1e-5")
    assert (changed.status, dashboard.jobs[0]["submission_id"] in changed.err) == (2, True)
    assert (len(dashboard.jobs), len(dashboard.packages)) == (1, 1)
    assert (submit("name=other").status, len(dashboard.jobs)) == (0, 2)


def test_the_job_is_named_after_the_run_whatever_is_uploaded(submit, dashboard, tiny_model):
    result = submit("name=mine", f"model.path={tiny_model()}")
    assert "/tokenizer.json\n" in result.out
    assert dashboard.jobs[0]["submission_id"].startswith("mine-")


def test_a_secret_is_sent_only_on_request_and_then_only_in_the_package(submit, dashboard):
    env = "env={DB_PWD: hunter2, HOOK: 'https://chat/hunter3', NCCL_DEBUG: WARN}"
    results = [submit(env, "name=a; $(reboot) 故障"), submit(env, "--send-env", "DB_PWD")]
    visible = json.dumps(dashboard.jobs) + "".join(result.out + result.err for result in results)
    assert "hunter" not in visible and dashboard.token not in visible
    assert "--send-env DB_PWD" in results[0].out
    assert dashboard.jobs[0]["entrypoint"] == "python -m orchestrator train job.yaml"
    assert dashboard.jobs[0]["submission_id"].startswith("a-reboot-")
    configs = [zipfile.ZipFile(BytesIO(p)).read("job.yaml") for p in dashboard.packages.values()]
    assert [yaml.safe_load(text)["env"] for text in configs] == [
        {"NCCL_DEBUG": "WARN"},
        {"NCCL_DEBUG": "WARN", "DB_PWD": "hunter2"},
    ]


def test_each_file_that_is_sent_is_listed(submit):
    Path("d/more").mkdir(parents=True)
    for name in ("d/a.jsonl", "d/more/b.jsonl"):
        Path(name).write_text(Path("train.jsonl").read_text())
    assert "\n  d/a.jsonl\n  d/more/b.jsonl\n" in submit("data.train=d").out


def test_the_token_is_found_where_ray_keeps_it(submit, dashboard, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    assert "wants a token" in submit().err
    (file := Path.home() / ".ray" / "auth_token").parent.mkdir(parents=True)
    file.write_text("another\n")
    assert "refuses this machine's token" in submit().err
    file.write_text("two\nlines")
    assert "one line" in submit().err
    file.write_text(f"{dashboard.token}\r\n", encoding="utf-8-sig")
    assert submit().status == 0
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", "absent")
    assert "absent: the token cannot be read" in submit().err


def test_a_cluster_that_asks_for_no_token_is_sent_none(submit, dashboard):
    dashboard.token, dashboard.version = None, "2.40.0"
    result = submit()
    assert (result.status, set(dashboard.headers_seen)) == (0, {None})
    assert "runs Ray 2.40.0" in result.out


def test_addresses(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://second:1")
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "https://first/ray/")
    assert [jobs_address("given:1"), jobs_address(None)] == ["http://given:1", "https://first/ray"]
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS")
    assert jobs_address(None) == "http://second:1"
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")
    assert jobs_address(None) == DEFAULT_ADDRESS


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["train.lr=fast"], "train.lr"),
        (["data.train=absent.jsonl"], "no such file"),
        (["--address", "ray://head:10001"], "should be a dashboard's"),
        (["--address", "head:port"], "should be a dashboard's"),
        (["--address", "http://me:hunter2@head"], "no password"),
        (["--detach", "--fetch", "here"], "--run none --fetch"),
        (["--run", "none"], "give --fetch"),
        (["--send-env", "A=hunter2"], "only the name"),
        (["--run", "train", "sweep.space={env.DB_PWD: [hunter2, b]}"], "env.DB_PWD"),
        (["--run", "sweep"], "`sweep` section"),
        (["--fetch", "train.jsonl"], "cannot be written"),
        (["--fetch", "..", "name=laptop"], "no fetch brought"),
    ],
)
def test_mistakes_are_refused_before_the_cluster_is_asked(submit, dashboard, arguments, said):
    result = submit(*arguments)
    assert (result.status, said in result.err, dashboard.headers_seen) == (2, True, [])
    assert "hunter2" not in result.err


def test_an_address_without_a_dashboard(submit, dashboard):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = submit("--address", f"127.0.0.1:{closed.getsockname()[1]}")
    assert (result.status, "port-forward" in result.err) == (2, True)
    result = submit("--address", f"127.0.0.1:{dashboard.server_port}/else/where")
    assert (result.status, "is no Ray dashboard" in result.err) == (2, True)


def offer_run(dashboard, folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    pack_run(folder, archive := folder.with_suffix(".tar"))
    dashboard.log_file = archive.read_bytes()
    offer = json.dumps({"file": "run.tar", "bytes": len(dashboard.log_file)})
    dashboard.moments = [running(f"{READY}{offer}\n")]


def files_in(folder):
    files = folder.rglob("[!.]*")
    return {str(p.relative_to(folder)): p.read_text() for p in files if p.is_file()}


def test_a_fetch_replaces_the_last_and_a_broken_one_changes_nothing(submit, dashboard, tmp_path):
    fetch, folder = ("--run", "none", "--fetch", "got"), Path("got/job")
    skipped = ["checkpoints/step-1/w", ".staging/w", "trials/1/checkpoints/step-1/w"]
    first = {"record.json": "1", "adapter/old": "1"}
    offer_run(dashboard, tmp_path / "first", first | dict.fromkeys(skipped, ""))
    assert (submit(*fetch).status, files_in(folder)) == (0, first)

    (folder / "notes.txt").write_text("mine")
    before, second = files_in(folder), {"record.json": "2", "adapter/new": "2"}
    offer_run(dashboard, tmp_path / "second", second)
    dashboard.log_file = dashboard.log_file[:1024]
    assert (submit(*fetch).status, files_in(folder)) == (1, before)

    offer_run(dashboard, tmp_path / "second", second)
    assert submit(*fetch).status == 0
    assert files_in(folder) == second | {"notes.txt": "mine"}
    assert (len(dashboard.stopped), list(folder.parent.iterdir())) == (3, [folder])


@pytest.fixture
def fetch(submit, dashboard, tmp_path_factory):
    def run(files):
        offer_run(dashboard, tmp_path_factory.mktemp("cluster"), files)
        return submit("--run", "none", "--fetch", "got")

    return run


def write_here(files):
    for name, text in files.items():
        (path := Path("got/job", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def test_a_fetch_keeps_what_only_this_machine_has(fetch):
    fetch({"record.json": "1", "adapter/w.safetensors": "1", "evals/gone/scores.json": "1"})
    mine = ["evals/a/scores.json", "evals/b/scores.json", "merged/w.safetensors", "adapter/n.md"]
    write_here(mine := dict.fromkeys(mine, "mine"))
    second = {"record.json": "2", "adapter/w.safetensors": "2", "evals/c/scores.json": "2"}
    result = fetch(second | {"evals/b/scores.json": "2", "merged/w-1.safetensors": "2"})
    assert (result.status, result.out.count("is kept")) == (0, 2)
    assert files_in(Path("got/job")) == second | mine | {"evals/gone/scores.json": "1"}


@pytest.mark.parametrize("mark", [None, ""], ids=["with hashes", "without"])
def test_an_adapter_that_was_changed_here_is_neither_lost_nor_mixed(fetch, mark):
    first = {"record.json": "1", "adapter/config.json": "1", "adapter/w.safetensors": "1"}
    fetch(first)
    write_here(mine := {"adapter/config.json": "mine", "adapter/extra.safetensors": "mine"})
    assert "adapter was changed or damaged here" in fetch(first).out
    assert files_in(Path("got/job")) == first | mine
    if mark is not None:
        write_here({".fetched": mark})
    assert "local-changes/1" in fetch(second := dict.fromkeys(first, "2")).out
    assert files_in(Path("got/job/local-changes/1")) == (mine if mark is None else first | mine)
    assert {n: t for n, t in files_in(Path("got/job")).items() if "local" not in n} == second


def recorded(*attempts, step=3):
    best = {"step": step, "val_loss": 1.0} if step else None
    return json.dumps({"attempts": [{"id": a} for a in attempts], "last_step": step, "best": best})


def test_a_run_that_failed_before_its_first_step_gives_way_to_the_next_try(fetch):
    assert fetch({"record.json": recorded("a", step=0)}).status == 0
    assert fetch(trained := {"record.json": recorded("b"), "adapter/w": "b"}).status == 0
    assert fetch({"record.json": recorded("c", step=0)}).status == 1
    assert files_in(Path("got/job")) == trained


def test_a_sweep_with_a_new_winner_is_the_same_sweep(fetch):
    trials = {"sweep.json": "", "trials/001/record.json": recorded("a")}
    assert fetch(trials | {"record.json": recorded("a")}).status == 0
    later = trials | dict.fromkeys(["record.json", "trials/002/record.json"], recorded("b"))
    assert (fetch(later).status, files_in(Path("got/job"))) == (0, later)


@pytest.mark.parametrize(
    ("others", "record"), [({}, "record.json"), ({"sweep.json": ""}, "trials/000/record.json")]
)
def test_another_run_of_the_same_name_does_not_replace_a_fetched_one(fetch, others, record):
    def run(*attempts):
        return others | {record: recorded(*attempts)}

    assert [fetch(run("a")).status, fetch(run("a", "b")).status] == [0, 0]
    result = fetch(run("c"))
    assert (result.status, "another run of this name" in result.out) == (1, True)
    assert files_in(Path("got/job")) == run("a", "b")


def test_a_fetch_says_why_the_cluster_had_nothing(submit, dashboard):
    dashboard.moments = [{"status": "FAILED", "logs": "The cluster has no run at /x.\n"}]
    result = submit("--run", "none", "--fetch", "got")
    assert (result.status, "no run at /x" in result.out) == (1, True)


def test_it_needs_only_the_base_install(dashboard):
    absent = [
        "torch",
        "transformers",
        "peft",
        "accelerate",
        "safetensors",
        "huggingface_hub",
        "ray",
    ]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "from orchestrator.cli import main; main()"
    )
    subprocess.run([sys.executable, "-c", script, "submit", "job.yaml"], check=True)
    assert len(dashboard.jobs) == 1
