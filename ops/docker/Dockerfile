# From the project's root: docker build -f ops/docker/Dockerfile --target gpu|cpu|gateway|flower .
# CUDA's libraries come as Python packages, so the GPU image needs only the host's driver.
FROM python:3.12-slim AS base
RUN useradd --create-home --uid 1000 encoderq \
    && install --directory --owner encoderq /home/encoderq/.cache
COPY . /opt/encoderq
ENV PIP_CONSTRAINT=/opt/encoderq/requirements.lock PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
WORKDIR /home/encoderq

FROM base AS flower
RUN pip install '/opt/encoderq[flower]'
USER 1000
CMD ["celery", "-A", "encoderq.celery", "flower"]

FROM base AS gateway
RUN pip install '/opt/encoderq[gateway]'
ENV ENCODERQ_HTTP_HOST=0.0.0.0
USER 1000
CMD ["encoderq", "gateway"]

FROM base AS cpu
RUN pip install '/opt/encoderq[worker,tracing]'
USER 1000
CMD ["encoderq", "worker"]

FROM base AS gpu
RUN pip install '/opt/encoderq[gpu,tracing]'
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
CMD ["encoderq", "worker"]
