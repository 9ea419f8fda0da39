# Test servers, for machines that cannot start them from PATH or conda-forge:
#
#   docker compose -f docker/compose.yaml up -d
#   TSP_TEST_S3_ENDPOINT=http://127.0.0.1:9000 TSP_TEST_GCS_ENDPOINT=http://127.0.0.1:4443 make test
#
# Or run the tests in a container too:
#
#   docker compose -f docker/compose.yaml run --build tests
name: tensorstore-py
services:
  minio:
    image: minio/minio:RELEASE.2025-01-20T14-49-07Z
    command: server /data
    environment:
      MINIO_ROOT_USER: tensorstore
      MINIO_ROOT_PASSWORD: tensorstore-secret
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    ports:
      - "127.0.0.1:9000:9000"
  fake-gcs-server:
    image: fsouza/fake-gcs-server:1.54.0
    command: >-
      -scheme http -backend memory -port 4443
      -external-url http://127.0.0.1:4443 -public-host 127.0.0.1:4443
    ports:
      - "127.0.0.1:4443:4443"
  tests:
    profiles: [tests]
    build:
      context: ..
      dockerfile: docker/Dockerfile
    depends_on: [minio, fake-gcs-server]
    network_mode: host # the tests talk to loopback only
    environment:
      CI: "true"
      TSP_TEST_S3_ENDPOINT: http://127.0.0.1:9000
      TSP_TEST_GCS_ENDPOINT: http://127.0.0.1:4443
