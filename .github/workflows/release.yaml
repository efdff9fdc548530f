# Publishes the archives, the charts and the images for a tag such as v0.2.0.
name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04}
          - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Check that the tag is the version of the programs and the charts
        run: |
          version="${GITHUB_REF_NAME#v}"
          grep -qxF "version = \"$version\"" Cargo.toml
          for chart in deploy/charts/*/Chart.yaml; do
            grep -qxF "version: $version" "$chart"
            grep -qxF "appVersion: $version" "$chart"
          done
          echo "VERSION=$version" >>"$GITHUB_ENV"
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_ENV"

      # The programs embed the charts, so this comes before the build.
      - name: Have the charts name the published images
        run: |
          sed -i "s|^  repository: spokesync$|  repository: $REGISTRY/spokesync|" deploy/charts/spokesync-hub/values.yaml
          sed -i "s|^  repository: spokesync$|  repository: $REGISTRY/spokesync-agent|" deploy/charts/spokesync-agent/values.yaml

      - name: Build the images
        run: |
          docker build --file deploy/Dockerfile --tag "$REGISTRY/spokesync:$VERSION-$ARCHITECTURE" .
          docker build --file deploy/Dockerfile --tag "$REGISTRY/spokesync-agent:$VERSION-$ARCHITECTURE" --target agent .

      # The build stage has the programs compiled already, against an older C library than the runner's.
      - name: Make the archives
        run: |
          docker build --file deploy/Dockerfile --tag build --target build .
          docker run --name package build deploy/package
          docker cp package:/source/dist dist

      - name: Push the images
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker push "$REGISTRY/spokesync:$VERSION-$ARCHITECTURE"
          docker push "$REGISTRY/spokesync-agent:$VERSION-$ARCHITECTURE"

      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.architecture }}
          path: dist
          if-no-files-found: error

  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*

      - name: Gather the files
        run: |
          mkdir dist
          cp dist-*/*.tar.gz dist-amd64/*.tgz dist
          cd dist
          sha256sum -- *.tar.gz *.tgz >SHA256SUMS

      - name: Publish the images for both platforms, and the charts
        run: |
          registry="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for name in spokesync spokesync-agent; do
            image="$registry/$name:${GITHUB_REF_NAME#v}"
            docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          done
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for chart in dist/*.tgz; do
            helm push "$chart" "oci://$registry/charts"
          done

      - name: Publish the release
        run: |
          gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --verify-tag \
            --notes "Read [the changelog]($GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/CHANGELOG.md) before you upgrade."
