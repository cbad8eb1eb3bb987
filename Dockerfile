# The image that the chart runs: docker buildx build --build-arg VERSION=v0.1.0 .
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
ARG VERSION=devel
RUN CGO_ENABLED=0 GOOS=linux GOARCH=$TARGETARCH go build -trimpath -o /stowage \
      -ldflags "-s -w -X github.com/stowage/stowage/internal/version.release=$VERSION" ./cmd/stowage

# The tools of newer releases make filesystems with features that older kernels
# refuse to mount.
FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates e2fsprogs xfsprogs \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /stowage /usr/local/bin/stowage
COPY LICENSE /usr/share/doc/stowage/LICENSE
LABEL org.opencontainers.image.source=https://github.com/stowage/stowage \
      org.opencontainers.image.licenses=Apache-2.0
USER 65532:65532
ENTRYPOINT ["stowage"]
