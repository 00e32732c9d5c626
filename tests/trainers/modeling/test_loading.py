"""What loading in shards has to switch off in transformers."""

import threading

import torch
from transformers import modeling_utils

from trainers.job import ModelSpec
from trainers.modeling.loading import load_model


def test_shards_are_cut_without_reserving_room_or_reading_ahead(tiny_model, monkeypatch):
    """The whole load fails this too, if transformers comes to do either by other means."""
    done, start = set(), threading.Thread.start

    def starting(thread):
        if thread.name.startswith("ThreadPoolExecutor"):
            done.add("read ahead")
        start(thread)

    spec, cpu = ModelSpec(tiny_model()), torch.device("cpu")
    monkeypatch.setattr(threading.Thread, "start", starting)
    monkeypatch.setattr(modeling_utils, "caching_allocator_warmup", lambda *_: done.add("reserved"))
    load_model(spec, torch.float32, cpu, cut=lambda _, tensor: tensor.detach())
    assert done == set()
    load_model(spec, torch.float32, cpu)
    assert done == {"reserved", "read ahead"}
