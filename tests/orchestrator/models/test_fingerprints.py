"""What tells one model's weights from another's."""

import torch
from safetensors.torch import save_file

from orchestrator.models.fingerprints import files_fingerprint, tensors_fingerprint
from trainers.job import ModelSpec


def test_a_change_to_any_one_tensor_of_a_large_file_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.models.fingerprints.SMALL_FILE", 2**16)
    tensors = {"a": torch.ones(2**20), "experts": torch.ones(8, 32, 64), "z": torch.ones(2**20)}
    tensors |= {f"small.{number}": torch.ones(3) for number in range(20)}

    def fingerprints(**changes):
        save_file(tensors | changes, tmp_path / "model.safetensors")
        return files_fingerprint(spec := ModelSpec(tmp_path), {}), tensors_fingerprint(spec)

    found = [fingerprints(), *(fingerprints(**{name: t + 1}) for name, t in tensors.items())]
    found += [
        fingerprints(experts=tensors["experts"].index_fill(0, torch.tensor(expert), 2))
        for expert in range(8)
    ]
    by_file, by_tensor = map(set, zip(*found, strict=True))
    assert len(by_file) < len(by_tensor) == len(found)
