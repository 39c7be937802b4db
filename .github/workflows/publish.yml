# Publishes the two images and the chart to GitHub's registry, on a tag such as v0.1.0.
name: Publish

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

jobs:
  checks:
    uses: ./.github/workflows/ci.yml

  publish:
    needs: checks
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
      packages: write
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: The tag is the project's version
        run: |
          version=$(python3 -c 'import tomllib; print(tomllib.load(open("pyproject.toml", "rb"))["project"]["version"])')
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, but pyproject.toml says $version."
            exit 1
          fi
          echo "VERSION=$version" >> "$GITHUB_ENV"
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >> "$GITHUB_ENV"
      - name: Build the images
        run: |
          for pair in gateway=triton-gateway triton=triton-gateway-triton; do
            docker build --file deploy/Dockerfile --target "${pair%=*}" --tag "$REGISTRY/${pair#*=}:$VERSION" \
              --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          done
      - name: Package the chart, with these images as its default
        run: |
          sed -i "s|^  registry: \"\".*|  registry: $REGISTRY|" deploy/chart/values.yaml
          helm package deploy/chart --destination dist
      - name: Push the images, and then the chart
        env:
          TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker push "$REGISTRY/triton-gateway:$VERSION"
          docker push "$REGISTRY/triton-gateway-triton:$VERSION"
          helm push "dist/triton-gateway-$VERSION.tgz" "oci://$REGISTRY/charts"
