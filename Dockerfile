# The planning service, which has no torch. With `--target worker` a CPU worker, and with
# `--target example-launcher` the example's model server, which shows what a launcher's image needs.
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY planner planner
COPY api api
COPY sharders sharders
RUN python -m venv /opt/shardplan && /opt/shardplan/bin/pip install --no-cache-dir ".[postgres]"

FROM build AS build-worker
# PyPI's torch brings some GB of CUDA libraries. An index of CPU builds, given here, leaves them out.
ARG PIP_EXTRA_INDEX_URL
# TorchRec requires FBGEMM's CUDA build, so it goes in last and without its requirements.
RUN /opt/shardplan/bin/pip install --no-cache-dir ".[cpu,bucket]" \
    && /opt/shardplan/bin/pip install --no-cache-dir --no-deps torchrec==1.8.0

FROM python:3.11-slim AS worker
COPY --from=build-worker /opt/shardplan /opt/shardplan
# torch looks its user up by number.
RUN useradd --uid 10001 --create-home shardplan
ENV PATH=/opt/shardplan/bin:$PATH
USER 10001:10001
EXPOSE 29700 9100
HEALTHCHECK --interval=5s --timeout=5s --start-period=10m \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:9100/healthz', trust_env=False).raise_for_status()"]
# Arguments to `docker run` are the plan, --weights and --rank.
ENTRYPOINT ["shardplan", "worker", "--listen", "0.0.0.0:29700", "--metrics-port", "9100"]

FROM worker AS example-launcher
COPY examples/model_server.py /app/
WORKDIR /app
ENV UVICORN_HOST=0.0.0.0
EXPOSE 8000
HEALTHCHECK --interval=5s --timeout=5s --start-period=10m \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/healthz', trust_env=False).raise_for_status()"]
ENTRYPOINT ["uvicorn", "model_server:app", "--no-access-log"]

FROM python:3.11-slim AS service
COPY --from=build /opt/shardplan /opt/shardplan
RUN install -d -o 10001 -g 10001 /data
ENV PATH=/opt/shardplan/bin:$PATH
USER 10001:10001
# The default store is shardplan.db in the working directory.
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s \
    CMD ["python", "-c", "import httpx; httpx.get('http://127.0.0.1:8000/healthz', trust_env=False).raise_for_status()"]
# Arguments to `docker run` are further options. It needs SHARDPLAN_TOKEN or --allow-unauthenticated.
ENTRYPOINT ["shardplan", "serve", "--host", "0.0.0.0"]
