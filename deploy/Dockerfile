# Two images, both built from the repository's root:
#
#   docker build --file deploy/Dockerfile --tag REGISTRY/spokesync:0.2.0 .
#   docker build --file deploy/Dockerfile --tag REGISTRY/spokesync-agent:0.2.0 --target agent .
#
# The base images are arguments, so that a mirror or a stand-in can take their place. The Rust image must not have a
# newer C library than the Debian image.
ARG RUST_IMAGE=rust:1.95-bookworm
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2
ARG DEBIAN_IMAGE=debian:bookworm-slim

FROM $RUST_IMAGE AS build
WORKDIR /source
COPY . .
RUN deploy/build-programs /programs
# The agent's whole file system: the program, and the C libraries that it is linked with.
RUN install -D /programs/spokesync-agent /agent/usr/local/bin/spokesync-agent \
    && ldd /programs/spokesync-agent | grep -o '/[^ ]*' | xargs cp --parents --dereference --target-directory /agent

FROM scratch AS agent
COPY --from=build /agent /
ENV PATH=/usr/local/bin
# A number, so that the kubelet can check `runAsNonRoot`.
USER 65532:65532
CMD ["spokesync-agent"]

# conda-forge builds these programs statically, for amd64 and arm64. The tests use the same packages.
FROM $MICROMAMBA_IMAGE AS renderers
RUN micromamba create --yes --quiet --prefix /tmp/renderers --override-channels --channel conda-forge \
    kubernetes-helm=4.2.0 kustomize=5.8.1 go-sops=3.13

# The default image has all three programs, and what the hub needs to fetch and render.
FROM $DEBIAN_IMAGE
# ssh refuses to run as a user that has no name. libnss-unknown gives a name to any user ID, such as OpenShift assigns.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates git gpg libnss-unknown openssh-client \
    && rm -r /var/lib/apt/lists
COPY --from=renderers /tmp/renderers/bin/helm /tmp/renderers/bin/kustomize /tmp/renderers/bin/sops /usr/local/bin/
COPY --from=build /programs/ /usr/local/bin/
USER 65532:65532
CMD ["spokesync", "--help"]
