# BASE_IMAGE must be Debian-based, with Python 3.11 or later, its headers and its venv module.
ARG BASE_IMAGE=python:3.15-slim

FROM ${BASE_IMAGE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL
ARG PIP_TRUSTED_HOST
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 TIDELOG_REQUIRE_COMPILED=1
WORKDIR /source

# Install the dependencies first, so that their layer stays cached when the source changes.
COPY pyproject.toml ./
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb')); \
print(*project['build-system']['requires'], sep='\n', file=open('/build.txt', 'w')); \
print(*project['project']['dependencies'], sep='\n', file=open('/run.txt', 'w'))" \
    && python -m venv /tools \
    && /tools/bin/pip install --requirement /build.txt \
    && python -m venv --without-pip /opt/tidelog \
    && /tools/bin/pip --python /opt/tidelog/bin/python install --requirement /run.txt

COPY README.md ./
COPY client client
COPY node node
RUN /tools/bin/pip wheel --no-deps --no-build-isolation --wheel-dir /wheel . \
    && /tools/bin/pip --python /opt/tidelog/bin/python install --no-deps /wheel/*.whl \
    && find /opt/tidelog -name '*.so' -not -path '*.libs/*' -exec strip --strip-debug {} +

FROM ${BASE_IMAGE}
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin tidelog \
    && install --directory --owner tidelog --group tidelog --mode 700 /data /secrets
COPY --from=build /opt/tidelog /opt/tidelog
ENV PATH=/opt/tidelog/bin:$PATH \
    TIDELOG_DATA=/data \
    TIDELOG_SECRETS_DIR=/secrets \
    TIDELOG_RESP=0.0.0.0:6379 \
    TIDELOG_GRPC=0.0.0.0:7379 \
    TIDELOG_HTTP=0.0.0.0:8379 \
    TIDELOG_PEER_LISTEN=0.0.0.0:9379
USER 10001:10001
VOLUME /data /secrets
EXPOSE 6379 7379 8379 26379
HEALTHCHECK --interval=5s --timeout=5s --start-period=30s \
    CMD ["python", "-m", "tidelog_node.frontends.http.probe"]
ENTRYPOINT ["tidelog"]
CMD ["serve"]
