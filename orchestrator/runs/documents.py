"""How a typed JSON document is read and written."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from orchestrator.errors import InputError
from orchestrator.files.atomic import write_json


class Part(BaseModel):
    """A field without a default is one that every release wrote. Unknown fields are kept."""

    model_config = ConfigDict(extra="allow")

    def document(self) -> dict[str, Any]:
        """As it is stored: a field that was never read or assigned is absent, not null."""
        return self.model_dump(exclude_unset=True)


class Document(Part):
    """A whole file."""

    FORMAT: ClassVar[int] = 1
    KIND: ClassVar[str] = "a run's record"
    REMEDY: ClassVar[str] = "Put the file back from a backup, or choose another name or output."

    format: int

    @classmethod
    def read(cls, file: Path) -> Self | None:
        """None if there is no such file."""
        try:
            stored = json.loads(file.read_text(encoding="utf-8"))
            newer = int(stored["format"]) > cls.FORMAT
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise InputError(f"{file}: cannot be read ({error.strerror}).") from None
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise InputError(f"{file} is not {cls.KIND}, or is damaged. {cls.REMEDY}") from None
        if newer:
            raise InputError(f"{file} was written by a newer raysft. Upgrade to open it.")
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(
                f"{file} is damaged: `{field}` is missing, or is not as raysft wrote it. {cls.REMEDY}"
            ) from None

    def write(self, file: Path) -> None:
        write_json(file, self.document())
