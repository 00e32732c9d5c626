"""Telling damage from an edit."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from orchestrator.runs.damage import looks_damaged


@given(start=st.floats(0, 1), length=st.integers(1, 400), fill=st.sampled_from([0, 0xFF]))
def test_overwritten_bytes_are_never_taken_for_an_edit(tmp_path_factory, start, length, fill):
    folder, chance = tmp_path_factory.getbasetemp(), torch.Generator().manual_seed(0)
    tensors = {f"{n}.lora_B.weight": torch.randn(8, 4, generator=chance) for n in range(5)}
    save_file(tensors, original := folder / "original.safetensors")
    content = bytearray(original.read_bytes())
    first = int(start * (len(content) - length))
    content[first : first + length] = bytes([fill]) * length
    (copy := folder / "copy.safetensors").write_bytes(content)
    assert looks_damaged(copy, original, changed=True) == (content != original.read_bytes())
    save_file({name: tensor * (1.5 + start) for name, tensor in tensors.items()}, copy)
    assert not looks_damaged(copy, original, changed=True)
    assert not looks_damaged(copy, changed=True)
