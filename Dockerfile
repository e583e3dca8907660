# docker build -t nemo-optim .                                          for GPUs, with NVIDIA's apex
# docker build -t nemo-optim:cpu --build-arg BASE=python:3.11-slim .    for CPUs
ARG BASE=nvcr.io/nvidia/pytorch:26.04-py3
FROM ${BASE}

WORKDIR /opt/nemo-optim
COPY . .

# NVIDIA's images pin many packages through this variable, which would keep pip from upgrading them for NeMo.
ENV PIP_CONSTRAINT=""

# A base that has torch keeps it, with the packages that were built against it: pip fails rather than replace
# one. Any other base gets the versions that the tests pass with, and so does megatron-core on every base.
RUN python -m pip list --format=freeze > base.txt \
    && if grep -q '^torch==' base.txt; \
       then grep -iE '^(torch|torchvision|triton|pytorch.triton|apex|transformer.engine|numpy)==' base.txt; \
       else cat constraints.txt; \
       fi > pins.txt \
    && grep '^megatron-core==' constraints.txt >> pins.txt \
    && python -m pip install --no-cache-dir -c pins.txt . \
    && rm -rf base.txt build *.egg-info \
    && nemo-optim doctor --device cpu \
    && python -P -c 'import nemo.core.optim, megatron.core.models.gpt, nemo_optim.training.trainer'

# Run folders go under the working directory, so mount a volume here.
WORKDIR /workspace
CMD ["nemo-optim-train"]
