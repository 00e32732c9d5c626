"""What befalls a run's files: damage, edits, and the first release's format."""

import json
import os

from safetensors.torch import load_file, save_file

from orchestrator.runs.folder import RunFolder

WEIGHTS = "adapter_model.safetensors"


def zero_bytes(path, count=64):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size * 3 // 4)
        file.write(bytes(count))


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-8] ^= 1
    path.write_bytes(content)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def edit(path):
    """In place, as a hard link would pass on."""
    tensors = {name: 2 * tensor for name, tensor in load_file(path).items()}
    save_file(tensors, draft := path.with_name("draft"), {"format": "pt"})
    path.write_bytes(draft.read_bytes())
    draft.unlink()


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def change_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def as_first_released(run):
    """With no checksums, and a result that is hard-linked."""
    for state in run.folder.glob("checkpoints/*/state.json"):
        state.with_name("metrics.json").unlink()
        fields = json.loads(state.read_text())
        del fields["checksums"], fields["sha256"], fields["file_sizes"]["metrics.json"]
        state.write_text(json.dumps(fields | {"format": 1}))
    record = run.record
    del record["checksums"], record["model"]["tensors"], record["model"]["tokenizer"]
    (run.folder / "record.json").write_text(json.dumps(record))
    best = RunFolder(run.folder).checkpoint(record["best"]["step"])
    for file in (*best.glob("weights/*"), *run.folder.glob("tokenizer/*")):
        (run.folder / "adapter" / file.name).unlink()
        (run.folder / "adapter" / file.name).hardlink_to(file)
    return run
