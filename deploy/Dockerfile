# One image for a node, a gateway and a scheduler. docs/kubernetes.md says how to run each.
# From the repository's root: docker build -f deploy/Dockerfile -t ortet .

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package ortet --package ortet-bench

FROM debian:bookworm-slim
# The package lists stay, since a node finds in them the mirror that it makes `base` from.
RUN apt-get update -q && DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends \
    ca-certificates e2fsprogs kmod mmdebstrap qemu-system-x86 tini && apt-get clean
COPY --from=build /src/target/release/ortet /src/target/release/ortet-bench /usr/bin/
# The container's own network is private. Publish its port on loopback, or mount a config with TLS.
RUN mkdir /etc/ortet && echo 'server.allow_plain_http = true' >/etc/ortet/config.toml
EXPOSE 8000
# No VM outlives its container, so a node must pause its sandboxes, which SIGTERM does not do.
STOPSIGNAL SIGINT
# The storage daemon leaves its parent, so it needs an init to reap it.
ENTRYPOINT ["tini", "--", "ortet"]
CMD ["serve", "--listen", "0.0.0.0:8000"]
