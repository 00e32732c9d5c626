"""How long Ray Train's own elastic recovery takes after a lost node, on the same tiny model."""

import tempfile
import threading
import time
import uuid
from pathlib import Path


def seconds_after_lost_node(nodes, scratch):
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer

    signs = Path(tempfile.mkdtemp(dir=scratch))

    def loop():
        import ray.train
        import torch
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        base = AutoModelForCausalLM.from_pretrained(scratch / "model")
        model = torch.nn.parallel.DistributedDataParallel(
            get_peft_model(base, LoraConfig(target_modules="all-linear"))
        )
        size, tokens = ray.train.get_context().get_world_size(), torch.arange(64)[None]
        while True:
            model(input_ids=tokens, labels=tokens).loss.backward()
            (signs / f"stepped-on-{size}").touch()
            time.sleep(0.05)
            if size == 1 and (signs / "stepped-on-2").exists():
                return

    def wait_for(name):
        while not (signs / name).exists():
            if not fitting.is_alive() and not (signs / name).exists():
                raise RuntimeError(f"Ray Train ended before {name}.")
            time.sleep(0.05)

    first, second = nodes.add(1), nodes.add(1)
    trainer = TorchTrainer(
        loop,
        torch_config=TorchConfig(backend="gloo"),
        scaling_config=ScalingConfig(
            num_workers=(1, 2), use_gpu=True, elastic_resize_monitor_interval_s=5
        ),
        run_config=RunConfig(
            uuid.uuid4().hex, str(signs), failure_config=FailureConfig(max_failures=5)
        ),
    )
    fitting = threading.Thread(target=trainer.fit)
    fitting.start()
    wait_for("stepped-on-2")
    (signs / "stepped-on-1").unlink(missing_ok=True)  # It may have begun on one node.
    lost = time.monotonic()
    nodes.remove(second)
    wait_for("stepped-on-1")
    seconds = time.monotonic() - lost
    fitting.join()
    nodes.remove(first)
    return seconds
