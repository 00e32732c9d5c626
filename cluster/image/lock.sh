#!/bin/sh
# Writes requirements.txt again, for the image's Python and platform. Needs uv.
# Pins that still fit are kept; arguments, such as --upgrade, go to uv.
set -eu
cd "$(dirname "$0")/../.."
exec uv pip compile pyproject.toml cluster/image/requirements.in \
  --extra deepspeed --extra megatron --extra qlora --extra swanlab --constraints constraints.txt \
  --python-version 3.12 --python-platform x86_64-manylinux_2_39 \
  --no-annotate --custom-compile-command cluster/image/lock.sh \
  --output-file cluster/image/requirements.txt --quiet "$@"
