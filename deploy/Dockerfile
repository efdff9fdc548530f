# From the repository's root: docker build --file deploy/Dockerfile --tag REPOSITORY:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package spokesync-hub --package spokesync-agent --package spokesync-cli

FROM golang:1.25-bookworm AS renderers
RUN export CGO_ENABLED=0 GOTOOLCHAIN=auto \
    && go install -ldflags='-s -w' helm.sh/helm/v4/cmd/helm@v4.2.0 \
    && go install -ldflags='-s -w' sigs.k8s.io/kustomize/kustomize/v5@v5.8.1

FROM debian:bookworm-slim
# ssh refuses to run as a user that has no name.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates git openssh-client \
    && rm -r /var/lib/apt/lists \
    && useradd --uid 65532 --no-create-home spokesync
COPY --from=renderers /go/bin/helm /go/bin/kustomize /usr/local/bin/
COPY --from=build /source/target/release/spokesync-hub /source/target/release/spokesync-agent /source/target/release/spokesync /usr/local/bin/
# A number, so that the kubelet can check `runAsNonRoot`.
USER 65532:65532
CMD ["spokesync", "--help"]
