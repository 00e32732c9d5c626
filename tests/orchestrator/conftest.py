import pytest
import torch
from safetensors.torch import load_file, save_file


@pytest.fixture
def trained(make_config, copy_of_run):
    """A run of one step, whose result then gets noise: no tensor may go missing unnoticed."""

    def make(*overrides, kind="llama", noise=0.05):
        settings = ["train.steps=1", "train.warmup=0", "train.global_batch=8", "train.lr=1e-3"]
        run = copy_of_run(make_config(*settings, *overrides, kind=kind))
        torch.manual_seed(0)
        for file in run.folder.glob("[am]*/*.safetensors") if noise else ():
            noisy = {
                name: tensor + noise * torch.randn_like(tensor)
                if tensor.is_floating_point()
                else tensor
                for name, tensor in load_file(file).items()
            }
            save_file(noisy, file, {"format": "pt"})
        return run

    return make
