# For head and workers alike. From the repository's root:
#   docker build -f cluster/image/Dockerfile -t YOUR-REGISTRY/raysft:0.1.0 .
# `devel`, because Transformer Engine, DeepSpeed and Triton compile. cuDNN comes with torch.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# Ray's launcher needs rsync and ssh. Without the verbs libraries, NCCL falls back to sockets.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates ibverbs-providers ibverbs-utils iproute2 libibverbs1 librdmacm1t64 \
      openssh-client procps python3.12-dev python3.12-venv rsync \
 && rm -rf /var/lib/apt/lists/* \
 && python3.12 -m venv /opt/venv

ARG NVIDIA_WHEELS=/opt/venv/lib/python3.12/site-packages/nvidia
ENV PATH=/opt/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    CUDNN_PATH=$NVIDIA_WHEELS/cudnn \
    LD_LIBRARY_PATH=$NVIDIA_WHEELS/cudnn/lib:$NVIDIA_WHEELS/nccl/lib:$LD_LIBRARY_PATH

COPY cluster/image/requirements.txt /opt/requirements.txt
RUN grep -v '^transformer-engine-torch==' /opt/requirements.txt > /tmp/first.txt \
 && pip install --no-deps -r /tmp/first.txt
# This one is built against the torch that is now installed.
ARG MAX_JOBS=4
RUN CPATH=$NVIDIA_WHEELS/cudnn/include:$NVIDIA_WHEELS/nccl/include \
    pip install --no-deps --no-build-isolation -r /opt/requirements.txt

COPY pyproject.toml README.md LICENSE /tmp/raysft/
COPY orchestrator /tmp/raysft/orchestrator
COPY trainers /tmp/raysft/trainers
RUN pip install --no-deps --no-build-isolation /tmp/raysft && rm -rf /tmp/raysft && pip check
COPY cluster/image/stop-drivers /usr/local/bin/

# The cluster files mount the node's disk at /cache.
ENV HF_HOME=/cache/huggingface \
    RAYSFT_CACHE=/cache/raysft \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0
WORKDIR /root
