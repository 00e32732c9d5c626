from tests.orchestrator.submitting.fixtures import dashboard, fetch, laptop, ship, submit  # noqa: F401
