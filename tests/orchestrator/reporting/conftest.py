from tests.support.folders import make_run, real_record  # noqa: F401
