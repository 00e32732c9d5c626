"""pyarrow's clients of S3 and Google Cloud Storage, and what their errors mean."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

from trainers.storage.outages import NotStored, StoreDown, StoreRefused

ENDPOINTS = {"s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"), "gs": ("STORAGE_EMULATOR_HOST",)}
# pyarrow cannot resume an upload, so a large one's client repeats each part, for about a minute.
S3_PART_RETRIES, GCS_PART_SECONDS, GCS_SECONDS = 11, 60, 10
CAUSE_LENGTH = 400

# pyarrow gives a store's answer only as text. Waiting mends none of these.
LASTING = re.compile(
    r"AWS Error (ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_\w+|MISSING_\w+|\w*SIGNATURE\w*|"
    r"UNRECOGNIZED_CLIENT|OBJECT_NOT_IN_ACTIVE_TIER|UNKNOWN \(HTTP status (301|40[0135]|501)\)) |"
    r"Status\((PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ARGUMENT|UNIMPLEMENTED): |"
    r"Cannot open credentials file|^Bucket '.*' not found|^Not a regular file|': Access Denied"
)
# S3 answers 400 to a request that was damaged on the way, too.
DAMAGED = re.compile(r"ExceptionName: (IncompleteBody|BadDigest|XAmzContent\w+Mismatch)")
NO_TOKEN = "Could not create a OAuth2 access token"


def client(scheme: str, bucket: str, *, large_upload: bool = False) -> Any:
    endpoint = next(filter(None, map(os.environ.get, ENDPOINTS[scheme])), None)
    return _gcs(endpoint, large_upload) if scheme == "gs" else _s3(bucket, endpoint, large_upload)


@contextmanager
def errors_sorted(uri: str) -> Iterator[None]:
    """Turns pyarrow's errors into StoreDown or StoreRefused. Those of this machine's disk pass."""
    from pyarrow import ArrowException, ArrowInvalid

    try:
        yield
    except (OSError, ArrowException) as error:
        text = str(error)
        if getattr(error, "errno", None) and "Detail: [errno" not in text:
            raise
        cause = " ".join(text.split()).partition(" error_info=")[0][:CAUSE_LENGTH].rstrip(".")
        refusal = f"{uri}: {cause}. Check the name, and this machine's credentials."
        if isinstance(error, FileNotFoundError) or text.startswith("No such directory"):
            raise NotStored(refusal) from None
        bad_name = isinstance(error, ArrowInvalid) and "google::cloud" not in text
        if bad_name or (LASTING.search(text) and not DAMAGED.search(text)):
            raise StoreRefused(refusal) from None
        if NO_TOKEN in text:  # On Google's machines this can pass, so it counts as an outage.
            cause = "it has no credentials. Set GOOGLE_APPLICATION_CREDENTIALS on this machine."
            raise StoreDown(f"{uri} cannot be asked, as {cause}") from None
        raise StoreDown(f"{uri} does not answer: {cause}") from None


@cache
def _gcs(emulator: str | None, large_upload: bool) -> Any:
    from pyarrow.fs import GcsFileSystem

    limit = timedelta(seconds=GCS_PART_SECONDS if large_upload else GCS_SECONDS)
    if emulator is None:
        return GcsFileSystem(retry_time_limit=limit)
    scheme, _, host = emulator.rstrip("/").rpartition("://")
    return GcsFileSystem(
        anonymous=True, scheme=scheme or "http", endpoint_override=host, retry_time_limit=limit
    )


@cache
def _s3(bucket: str, endpoint: str | None, large_upload: bool) -> Any:
    from pyarrow import fs

    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        region=(region or "us-east-1") if endpoint else fs.resolve_s3_region(bucket),
        endpoint_override=endpoint,
        connect_timeout=5,
        request_timeout=30,
        # A small file then takes one request, which leaves no parts behind if it fails.
        allow_delayed_open=not large_upload,
        # The standard strategy has a quota of retries, which pyarrow never refills.
        retry_strategy=fs.AwsDefaultS3RetryStrategy(S3_PART_RETRIES if large_upload else 0),
    )
