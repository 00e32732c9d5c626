"""What a run keeps of the stages before it, so that it outlives them: their tokens, and their adapter."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.data.tokens.writer import token_sha256
from orchestrator.errors import InputError
from orchestrator.files.atomic import link_or_copy, publish_folder
from orchestrator.models.peft_folder import PeftFolder
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.parts import Ancestor
from orchestrator.runs.record import Record
from orchestrator.runs.tokens import SPLITS
from trainers.job import LoraSpec

PUT_BACK = "Put it back from a backup, or from the run that this one started from."


@dataclass(frozen=True)
class Lineage:
    ancestors: list[Ancestor] = field(default_factory=list)
    tokens: dict[str, Path] = field(default_factory=dict)
    """The files that they trained and validated on, by their hashes."""
    adapter: PeftFolder | None = None
    spec: LoraSpec | None = None
    """That adapter's."""

    def store(self, folder: RunFolder, record: Record) -> None:
        own = {record.data.splits[name].token_sha256 for name in SPLITS}
        for digest in self.tokens.keys() - own:
            if not _is_whole(path := folder.tokens(f"earlier-{digest[:16]}"), digest):
                link_or_copy(self.tokens[digest], path)
        if self.adapter and self.spec and not has_its_start(folder, record):
            (draft := folder.staging / "start").mkdir(exist_ok=True)
            self.adapter.write(draft, self.spec, record.model.path)
            if PeftFolder(draft).sha256 != record.starting_adapter:
                raise InputError(
                    f"model.adapter: {self.adapter.path} has changed just now. Try again."
                )
            publish_folder(draft, folder.start, folder.staging)


def has_its_start(folder: RunFolder, record: Record) -> bool:
    with suppress(InputError):
        return PeftFolder(folder.start).sha256 == record.starting_adapter
    return False


def tokens_of(folder: RunFolder, record: Record, digests: list[str]) -> dict[str, Path]:
    """Those of the run's own token files and of its ancestors' that are whole."""
    own = {record.data.splits[name].token_sha256: folder.tokens(name) for name in SPLITS}
    paths = {d: own.get(d) or folder.tokens(f"earlier-{d[:16]}") for d in digests}
    return {digest: path for digest, path in paths.items() if _is_whole(path, digest)}


def earlier_tokens(folder: RunFolder, record: Record) -> dict[str, Path]:
    """Beside the run's own. Without one, the blind test would score rows that were trained on."""
    own = {record.data.splits[name].token_sha256 for name in SPLITS}
    digests = [d for ancestor in record.lineage for d in ancestor.token_sha256 if d not in own]
    found = tokens_of(folder, record, digests)
    for digest in set(digests) - found.keys():
        raise InputError(
            f"{folder.tokens(f'earlier-{digest[:16]}')} is damaged or gone. {PUT_BACK}"
        )
    return found


def _is_whole(path: Path, digest: str) -> bool:
    return path.exists() and token_sha256(path) == digest
