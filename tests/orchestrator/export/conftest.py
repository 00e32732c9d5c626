from tests.support.folders import real_record  # noqa: F401
