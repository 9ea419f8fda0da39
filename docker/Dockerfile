# Runs the tests against the servers in compose.yaml.
FROM python:3.11.13-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 make \
    && rm -rf /var/lib/apt/lists/*

# An index with the CPU build of torch saves several GB.
ARG PIP_EXTRA_INDEX_URL
WORKDIR /tensorstore_py
COPY . .
RUN PIP_NO_CACHE_DIR=1 make .venv/.installed

CMD ["make", "test"]
