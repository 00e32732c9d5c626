from orchestrator.config.redaction import scrubbed


def test_an_error_loses_the_values_that_may_be_secrets():
    env = {"DB_PWD": "a\\b.c*", "NCCL_DEBUG": "TRACE", "DEBUG": "1"}
    error = {"lines": [f"1: {env['DB_PWD']} or {env['DB_PWD']!r}, TRACE"], "rank": 1}
    assert scrubbed(error, env) == {"lines": ["1: <redacted> or '<redacted>', TRACE"], "rank": 1}
