# Build with `make images`, which first fetches build/wheels. See README.md.
ARG BASE=python:3.11-slim-bookworm

# Dependencies come first and the source last, so that a change of source reuses the large layers.
FROM ${BASE} AS dependencies
ENV PATH=/opt/radioscape/bin:/opt/venv/bin:/usr/local/bin:/usr/sbin:/usr/bin:/bin \
    HOME=/tmp PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1
COPY docker/install-wheels /opt/radioscape/
COPY build/wheels/plain.txt /opt/radioscape/
RUN --mount=type=bind,source=build/wheels,target=/wheels \
    useradd --uid 10001 --user-group --no-create-home --home-dir /tmp radioscape \
    && python3 -m venv /opt/venv && /opt/radioscape/install-wheels plain
WORKDIR /tmp

FROM dependencies AS learn-dependencies
COPY build/wheels/learn.txt /opt/radioscape/
RUN --mount=type=bind,source=build/wheels,target=/wheels /opt/radioscape/install-wheels learn

FROM learn-dependencies AS torchserve-dependencies
RUN mkdir -p /usr/share/man/man1 && apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends openjdk-17-jre-headless >/dev/null \
    && apt-get clean && rm -rf /var/lib/apt/lists/*
COPY build/wheels/torchserve.txt /opt/radioscape/
RUN --mount=type=bind,source=build/wheels,target=/wheels /opt/radioscape/install-wheels torchserve

# PyTorch's wheels contain the CUDA libraries, and the container runtime mounts the driver. Triton compiles its
# launchers at run time, with a C compiler and Python's headers.
FROM dependencies AS cuda-dependencies
RUN headers=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))') && apt-get update -qq \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends gcc libc6-dev \
        $([ -f "$headers/Python.h" ] || echo python3-dev) >/dev/null \
    && apt-get clean && rm -rf /var/lib/apt/lists/*
COPY build/wheels/gpu.txt /opt/radioscape/
RUN --mount=type=bind,source=build/wheels,target=/wheels /opt/radioscape/install-wheels gpu

# /out is all that the source adds to an image.
FROM dependencies AS build
COPY pyproject.toml README.md LICENSE /source/
COPY docker/bin /opt/radioscape/bin
COPY docker/warm-kernels /opt/radioscape/
COPY src /source/src
COPY services /source/services
RUN --mount=type=bind,source=build/wheels,target=/wheels --mount=type=cache,id=radioscape-kernels,target=/cache \
    SOURCE_DATE_EPOCH=1700000000 pip install --quiet --no-cache-dir --no-deps --no-index --find-links /wheels/build \
        --root /out /source \
    && find /out -exec touch --date @1700000000 {} + && cp -a /out/opt/venv /opt/ \
    && /opt/radioscape/warm-kernels /cache /opt/radioscape/kernels \
    && mkdir /out/opt/radioscape && cp -a /opt/radioscape/bin /opt/radioscape/kernels /out/opt/radioscape/ \
    && radioscape models export ism --output /out/opt/radioscape/torchserve && chmod -R a+rX /out

FROM torchserve-dependencies AS radioscape-torchserve
COPY --from=build /out/opt /opt
USER 10001:10001
EXPOSE 8080
ENTRYPOINT ["torchserve-start"]
CMD []

FROM learn-dependencies AS radioscape-learn
COPY --from=build /out/opt /opt
USER 10001:10001
EXPOSE 7650 7651
ENTRYPOINT ["radioscape"]
CMD ["--help"]

FROM cuda-dependencies AS radioscape-cuda
COPY --from=build /out/opt /opt
# Some device plugins mount the driver in /usr/local/nvidia, outside the linker's cache.
ENV RADIOSCAPE_DEVICE=cuda TRITON_CACHE_DIR=/tmp/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
EXPOSE 7650 7651
ENTRYPOINT ["radioscape"]
CMD ["--help"]

FROM dependencies AS radioscape
COPY --from=build /out/opt /opt
USER 10001:10001
EXPOSE 7650 7651
ENTRYPOINT ["radioscape"]
CMD ["--help"]
