from orchestrator.export.card import model_card
from orchestrator.export.serving import Written
from orchestrator.runs.record import Record


def test_the_card_names_no_store_and_a_name_stays_text(real_record):
    private = {**real_record, "model": {**real_record["model"], "path": "s3://private/base"}}
    assert "private" not in model_card(Record.model_validate(private), None, Written(), whole=True)
    hostile = {**real_record, "name": "<script>[a](b)\n# c"}
    assert r"# \<script\>\[a\](b) \# c" in model_card(
        Record.model_validate(hostile), None, Written(), whole=True
    )
