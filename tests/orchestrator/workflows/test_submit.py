import json
import subprocess
import sys
import zipfile
from io import BytesIO

import pytest
import yaml

from orchestrator.submitting import job_logs


def test_ctrl_c_leaves_the_job_running(submit, dashboard, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(job_logs, "log_lines", interrupt)
    result = submit()
    assert (result.status, dashboard.stopped, "ray job stop" in result.out) == (130, [], True)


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
        (["--fetch", "train.jsonl"], "cannot be written"),
        (["--fetch", "..", "name=laptop"], "no fetch brought"),
    ],
)
def test_mistakes_are_refused_before_the_cluster_is_asked(submit, dashboard, arguments, said):
    result = submit(*arguments)
    assert (result.status, said in result.err, dashboard.headers_seen) == (2, True, [])
    assert "hunter2" not in result.err


def test_it_needs_only_the_base_install(laptop, dashboard):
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
