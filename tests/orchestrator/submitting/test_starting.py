from pathlib import Path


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


def test_each_file_that_is_sent_is_listed(submit):
    Path("d/more").mkdir(parents=True)
    for name in ("d/a.jsonl", "d/more/b.jsonl"):
        Path(name).write_text(Path("train.jsonl").read_text())
    assert "\n  d/a.jsonl\n  d/more/b.jsonl\n" in submit("data.train=d").out
