#!/bin/sh
# Writes requirements.txt again, for the image's Python and platform. Needs uv.
# Pins that still fit are kept; arguments, such as --upgrade, go to uv. Then run check.sh.
set -eu
cd "$(dirname "$0")/../.."
# transformer-engine-torch lists the CUDA 12 library until it is built, and that would overwrite ours.
echo transformer-engine-cu12 | uv pip compile pyproject.toml cluster/image/requirements.in \
  --extra deepspeed --extra linear-attention --extra megatron --extra qlora --extra swanlab \
  --extra wandb --extra mlflow \
  --constraints constraints.txt --excludes /dev/stdin \
  --python-version 3.12 --python-platform x86_64-manylinux_2_39 \
  --no-annotate --custom-compile-command cluster/image/lock.sh \
  --output-file cluster/image/requirements.txt --quiet "$@"
