from tests.orchestrator.submitting.fixtures import dashboard, laptop, submit  # noqa: F401
from tests.support.folders import real_record  # noqa: F401
