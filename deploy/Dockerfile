# From the repository's root, with BuildKit: docker build -f deploy/Dockerfile --build-arg VERSION=1.0.0 -t sandbox-mcp .
FROM --platform=$BUILDPLATFORM golang:1.26-bookworm AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY cmd cmd
COPY internal internal
ARG TARGETARCH
ARG VERSION
# Both architectures, so that sandboxes can run on nodes of either. The server is one of the two.
RUN for arch in amd64 arm64; do \
      CGO_ENABLED=0 GOOS=linux GOARCH=$arch go build -trimpath -ldflags="-s -w -X sandbox-mcp/internal/cli.release=$VERSION" \
        -o /out/sandbox-mcp-guest-linux-$arch ./cmd/sandbox-mcp || exit; \
    done \
 && mv /out/sandbox-mcp-guest-linux-${TARGETARCH:-$(go env GOARCH)} /out/sandbox-mcp

FROM debian:bookworm-slim
# The server clones a workspace's source itself, so that the token never enters a sandbox.
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates git \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 1000 --create-home sandbox-mcp
COPY --from=build /out/ /usr/local/bin/
USER 1000:1000
WORKDIR /home/sandbox-mcp
EXPOSE 8080 9090
ENTRYPOINT ["sandbox-mcp"]
