# From the repository's root: docker build --file deploy/Dockerfile --tag REPOSITORY:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package spokesync-hub --package spokesync-agent --package spokesync-cli

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /source/target/release/spokesync-hub /source/target/release/spokesync-agent /source/target/release/spokesync /usr/local/bin/
# A number, so that the kubelet can check `runAsNonRoot`.
USER 65532:65532
CMD ["spokesync", "--help"]
