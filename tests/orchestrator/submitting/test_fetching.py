from importlib.util import find_spec
from pathlib import Path

from tests.orchestrator.submitting.dashboard import offer_run
from tests.orchestrator.submitting.files import files_in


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


def test_a_fetch_says_why_the_cluster_had_nothing(submit, dashboard):
    dashboard.moments = [{"status": "FAILED", "logs": "The cluster has no run at /x.\n"}]
    result = submit("--run", "none", "--fetch", "got")
    assert (result.status, "no run at /x" in result.out) == (1, True)


def test_the_job_that_a_fetch_starts_is_a_module_of_ours(fetch, dashboard):
    fetch({"record.json": "1"})
    _, option, module, _ = dashboard.jobs[0]["entrypoint"].split()
    assert (
        option == "-m"
        and 'if __name__ == "__main__":' in Path(find_spec(module).origin).read_text()
    )
