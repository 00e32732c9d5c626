"""The judge, against a server that replies as each test says."""

import json
import time

import pytest

from orchestrator import InputError
from orchestrator.config.blind_test_section import Judge
from orchestrator.evaluation.judge import KEY_VARIABLE, PATIENCE, Judgement
from orchestrator.evaluation.predictions import Example, Prediction
from orchestrator.workflows.evaluate import evaluate_run
from orchestrator.workflows.export import export_run
from orchestrator.workflows.listing import list_runs
from orchestrator.workflows.report import make_report
from tests.support.gloo import GlooPool
from tests.support.mock_servers import ChatModel


def material(body):
    return json.loads(body["messages"][1]["content"])


def longer_wins(body):
    lengths = [len(material(body)[side]) for side in "AB"]
    return json.dumps({"better": "A" if lengths[0] > lengths[1] else "B"})


def judged(server, file, pairs, **settings):
    example = Example("t:1", {}, [{"role": "user", "content": "Why?"}], None, None)
    sides = (
        [Prediction(example, text, False) for text in side] for side in zip(*pairs, strict=True)
    )
    base, adapter, judging = Judgement(Judge(url=server.url, **settings), file).compare(*sides)
    assert [one.judged for one in base] == [
        None if a.judged is None else 1 - a.judged for a in adapter
    ]
    return [one.judged for one in adapter], judging.document()


def test_both_orders_are_asked_once_so_a_judge_that_likes_a_place_gives_a_tie(tmp_path):
    pairs = [("a", "bb"), ("ccc", "d"), ("same", "same")]
    with ChatModel(longer_wins) as server:
        for _ in range(2):
            assert judged(server, tmp_path / "kept", pairs) == (
                [1, 0, 0.5],
                {"model": "only", "scored": 3},
            )
        assert len(server.bodies) == 4
        assert not any(side in json.dumps(server.bodies) for side in ("adapter", "base", "tuned"))
    with ChatModel(lambda _: 'I think {"better": "a"}') as server:
        assert judged(server, tmp_path / "kept", pairs)[0] == [0.5] * 3


def test_what_fails_is_counted_never_scored_and_asked_again_later(tmp_path, monkeypatch):
    def reply(body):
        if "temperature" in body:
            return 400
        trouble = max(material(body)["A"], material(body)["B"]) if failing else ""
        time.sleep(2 * (trouble == "slow"))
        return {"limited": 429, "broken": 500, "odd": "The first."}.get(trouble) or longer_wins(
            body
        )

    monkeypatch.setenv(KEY_VARIABLE, "s3cret")
    pairs, failing = [("a", text) for text in ("limited", "slow", "odd", "fine", "broken")], True
    with ChatModel(reply) as server:
        shares, counts = judged(server, tmp_path / "kept", pairs, timeout_seconds=1, concurrent=1)
        assert shares == [None, None, None, 1, None]
        causes = dict.fromkeys(("rate_limited", "timed_out", "unreadable", "failed", "scored"), 1)
        assert counts == {"model": "only", **causes}
        failing = False
        assert judged(server, tmp_path / "kept", pairs)[0] == [1, 1, None, 1, 1]
    assert server.keys == {"Bearer s3cret"}
    assert "s3cret" not in (tmp_path / "kept").read_text()


def test_a_judge_that_refuses_the_key_is_soon_left_alone(tmp_path):
    with ChatModel(lambda _: 401) as server:
        shares, _ = judged(
            server, tmp_path / "kept", [("a", "b" * n) for n in range(1, 60)], concurrent=1
        )
    assert set(shares) == {None} and len(server.bodies) == PATIENCE


def test_a_key_in_the_address_is_refused_and_not_shown(make_config):
    with pytest.raises(InputError, match="neither a password nor a query") as refusal:
        make_config("blind_test.judge.url=http://localhost/v1?key=s3cret")
    assert "s3cret" not in str(refusal.value)


def test_the_verdict_the_listing_and_the_card_follow_the_latest_test(
    make_config, copy_of_run, tested, monkeypatch
):
    run = copy_of_run(make_config(*tested))
    page, ours = make_report([run.folder]), {line["adapter"].strip() for line in run.predictions}
    monkeypatch.setenv(KEY_VARIABLE, "s3cret")
    with ChatModel(
        lambda body: json.dumps({"better": "AB"[material(body)["B"] in ours]})
    ) as server:
        scores = evaluate_run(run.folder, [f"blind_test.judge.url={server.url}"], GlooPool)
    assert (
        scores.adapter["judge"] == pytest.approx(1 - scores.base["judge"])
        and scores.adapter["judge"] > 0.5
    )
    assert list_runs(run.folder)[0]["blind_score"]["metric"] == "judge"
    export_run(run.folder, ())
    assert "judge (model-judged) went from" in page.read_text()
    assert "| judge (model-judged) |" in (run.folder / "export/README.md").read_text()
    assert not any(b"s3cret" in f.read_bytes() for f in run.folder.rglob("*") if f.is_file())
