"""Which values of `env` may be stored or shown. Any other may be a secret, whatever its name."""

import re
from collections.abc import Mapping
from typing import Any

REDACTED = "<redacted>"
URL_PASSWORD = re.compile(r"://[^/\s]+@")
# The settings of the libraries that a worker runs on.
FAMILIES = re.compile(
    r"(NCCL|GLOO|UCX|FI|CUDA|CUBLAS|CUDNN|NVTE|NVSHMEM|RCCL|HIP|ROCR|HSA|TORCH|TORCHINDUCTOR"
    r"|TORCHDYNAMO|PYTORCH|TRITON|OMP|MKL|KMP|OPENBLAS|DNNL|ONEDNN|MALLOC|DS)_\w+"
)
NAMES = {
    "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ENABLE_HF_TRANSFER", "HF_XET_HIGH_PERFORMANCE", "TOKENIZERS_PARALLELISM",
    "TRANSFORMERS_OFFLINE", "TRANSFORMERS_VERBOSITY", "PYTHONHASHSEED", "PYTHONUNBUFFERED",
    "LD_LIBRARY_PATH", "TMPDIR", "TZ", "LANG", "LC_ALL", "RAYSFT_CACHE",
}  # fmt: skip
# A family's prefix can be put before anything. InfiniBand's partition key (PKEY) is no secret.
SECRET_WORD = re.compile(
    r"TOKEN|SECRET|PASS|PWD|(?<!_P)KEY|CRED|AUTH|COOKIE|PRIVATE|HOOK|_(PAT|PW|DSN|URL|URI)(_|$)",
    re.IGNORECASE,
)


def is_harmless(name: str, value: str = "") -> bool:
    known = name in NAMES or (FAMILIES.fullmatch(name) and not SECRET_WORD.search(name))
    return bool(known) and "://" not in value and "@" not in value and value != REDACTED


def swept_secrets(space: Mapping[str, Any]) -> list[str]:
    """The keys of a search space whose values may not be stored."""
    return [
        key
        for key, values in space.items()
        if key == "env"
        or (key.startswith("env.") and not is_harmless(key.removeprefix("env."), str(values)))
    ]


def without_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    """Takes a config as JSON, of this release or an earlier one."""
    env = config.get("env") or {}
    cleaned = {**config, "env": {n: v if is_harmless(n, v) else REDACTED for n, v in env.items()}}
    if (sweep := config.get("sweep")) and sweep.get("space"):
        hidden = {key: [REDACTED] for key in swept_secrets(sweep["space"])}
        cleaned["sweep"] = {**sweep, "space": sweep["space"] | hidden}
    return cleaned
