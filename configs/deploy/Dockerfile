# From the project's root:
#   docker build -f configs/deploy/Dockerfile -t callbridge .
#   docker run -p 8080:8080 --env-file .env --stop-timeout 330 \
#       -v "$PWD/callbridge.toml:/etc/callbridge/callbridge.toml:ro" -v calls:/var/lib/callbridge callbridge
# The config must take its host, workers and data_dir from the variables below, as one from `init` does.

FROM python:3.14-slim
ARG EXTRAS=postgres
COPY pyproject.toml README.md /src/
COPY bridge /src/bridge
COPY configs /src/configs
RUN pip install --no-cache-dir "/src[$EXTRAS]" && rm -r /src \
    && useradd --system --uid 10001 --create-home --home-dir /var/lib/callbridge callbridge
USER 10001
ENV CALLBRIDGE_HOST=0.0.0.0 CALLBRIDGE_WORKERS=auto CALLBRIDGE_DATA_DIR=/var/lib/callbridge
EXPOSE 8080
ENTRYPOINT ["callbridge"]
CMD ["serve", "--config", "/etc/callbridge/callbridge.toml"]
