"""Where a split's chunks are tokenized: in this process, unless the caller sets another executor.

Every command imports this as it starts, so it imports nothing that takes time.
"""

from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.data.tokens.chunks import ChunkFile
    from orchestrator.data.tokens.tokenization import RowTokenizer, TokenizedChunk

# A few seconds' work. Input up to this size shows no progress, and has all its bad rows counted.
FEW_CHUNKS = 8
Results = Generator["TokenizedChunk", None, None]
Executor = Callable[["ChunkFile", "RowTokenizer"], Results]
"""Gives a result for each chunk, in order. It is closed early if a bad row ends the work."""


def in_this_process(chunks: "ChunkFile", tokenizer: "RowTokenizer", first: int = 0) -> Results:
    return (tokenizer.tokenize(chunks.read(index)) for index in range(first, len(chunks)))


executor: ContextVar[Executor] = ContextVar("executor", default=in_this_process)
