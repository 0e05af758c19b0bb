# From the repository's root:
#   docker build -f deploy/Dockerfile -t batchmill .
#   docker build -f deploy/Dockerfile -t batchmill-cpu --build-arg DEVICE=cpu .
ARG DEVICE=gpu
# Any image of Debian or Ubuntu that has Python 3.11 or later, in place of the two below.
ARG BASE=${DEVICE}

# vLLM compiles some kernels as it starts, which takes the CUDA release that torch was built with.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04 AS gpu

# The same Ubuntu, because Ray wants one Python version on all the nodes of a cluster.
FROM ubuntu:24.04 AS cpu

FROM ${BASE}
ARG DEVICE
ARG EXTRA_PACKAGES=""

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl g++ libnuma1 python3-dev python3-venv redis-server \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/batchmill \
    && /opt/batchmill/bin/pip install --no-cache-dir uv==0.13.15 \
    && (getent passwd 1000 || useradd --uid 1000 ubuntu) \
    && install -d -o 1000 -g 1000 /cache /state /home/ubuntu
# Without this file, a Ray head calls the metadata addresses of three clouds as it starts.
RUN echo '{}' > /home/ubuntu/ray_bootstrap_config.yaml
ENV VIRTUAL_ENV=/opt/batchmill PATH=/opt/batchmill/bin:$PATH

# Without bytecode on disk, vLLM takes twice as long to start. On a CPU it turns Triton off, which
# takes a gigabyte.
WORKDIR /src
COPY pyproject.toml ./
COPY requirements requirements
RUN if [ "$DEVICE" = cpu ]; then export UV_OVERRIDE=requirements/cpu-overrides.txt; fi \
    && uv pip install --no-cache --compile-bytecode --constraints requirements/constraints.txt \
        --requirements pyproject.toml --extra "$DEVICE" --extra s3 --extra gcs --extra azure \
        $EXTRA_PACKAGES \
    && if [ "$DEVICE" = cpu ]; then uv pip uninstall triton; fi
# Or each new machine builds FlashInfer's kernels while its GPUs wait. `vllm download-kernels` runs
# this same command, but does not start without a GPU.
ARG PRECOMPILED_KERNELS=true
RUN if [ "$DEVICE" = gpu ] && [ "$PRECOMPILED_KERNELS" = true ]; then \
        PIP_NO_CACHE_DIR=1 python -m flashinfer download-kernels; \
    fi
COPY . .
RUN uv pip install --no-cache --compile-bytecode --no-deps .

# Kubernetes can tell that a user is not root only by a number.
USER 1000:1000
ENV HOME=/home/ubuntu HF_HOME=/cache XDG_STATE_HOME=/state \
    VLLM_CACHE_ROOT=/cache/vllm TRITON_CACHE_DIR=/cache/triton \
    FLASHINFER_WORKSPACE_BASE=/cache/flashinfer
WORKDIR /home/ubuntu
ENTRYPOINT ["batchmill"]
CMD ["--help"]
