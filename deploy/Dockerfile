# From the repository's root: docker build -f deploy/Dockerfile -t shardgate .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /usr/local

FROM debian:bookworm-slim
RUN useradd --system --uid 10001 shardgate \
    && install --directory --owner shardgate --mode 700 /var/lib/shardgate
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /usr/local/bin/shardgate /usr/local/bin/
USER 10001
ENV SHARDGATE_DIR=/var/lib/shardgate \
    SHARDGATE_LISTEN=0.0.0.0:27017 \
    SHARDGATE_METRICS=0.0.0.0:9217
VOLUME /var/lib/shardgate
EXPOSE 27017 9217
ENTRYPOINT ["shardgate"]
CMD ["serve"]
