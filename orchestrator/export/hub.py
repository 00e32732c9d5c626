"""Pushes an export to the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from orchestrator.errors import InputError, RunFailed, first_line

# An earlier push's, beside which loaders would take the wrong ones. The repository's history keeps them.
REPLACED = ["*.safetensors", "*.safetensors.index.json", "*.gguf", "*config.json", "Modelfile"]


def check_push(repository: str, *, public: bool) -> None:
    """Before the export, which may take long."""
    try:
        validate_repo_id(repository)
    except ValueError:
        raise InputError("--push takes a repository's name, such as OWNER/NAME.") from None
    with _explained(repository, InputError):
        name = (api := HfApi()).whoami()["name"]
        _refuse_public(api, repository if "/" in repository else f"{name}/{repository}", public)


def push_folder(folder: Path, repository: str, *, public: bool) -> str:
    """Gives its address."""
    with _explained(repository, RunFailed):
        made = (api := HfApi()).create_repo(repository, private=not public, exist_ok=True)
        _refuse_public(api, made.repo_id, public)
        api.upload_folder(
            repo_id=made.repo_id,
            folder_path=folder,
            commit_message="Upload from raysft",
            delete_patterns=REPLACED,
        )
    return str(made)


def _refuse_public(api: HfApi, repository: str, public: bool) -> None:
    try:
        is_public = not api.model_info(repository).private
    except RepositoryNotFoundError:
        return
    if is_public and not public:
        raise InputError(f"--push: anyone can see {repository}. Add --public, or name another.")


@contextmanager
def _explained(repository: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status in (401, 403) or "Token" in type(error).__name__:
            raise kind(
                f"--push: the Hub does not let you write {repository}. Run `hf auth login`, or set "
                "HF_TOKEN, with a token that may write."
            ) from None
        raise kind(f"--push: {repository}: {first_line(error)}. Give the command again.") from None
