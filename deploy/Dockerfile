# From the root of the repository: docker build -f deploy/Dockerfile -t IMAGE .

FROM --platform=$BUILDPLATFORM golang:1.26-trixie AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
RUN CGO_ENABLED=0 GOARCH=$TARGETARCH go build -trimpath -o /headrace ./cmd/headrace

# The binary loads libibverbs and libcuda at run time, and so needs glibc's loader
# even without them. It does not start on scratch or Alpine.
FROM debian:trixie-slim
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates libibverbs1 ibverbs-providers \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /headrace /usr/local/bin/headrace
USER 65532:65532
EXPOSE 7400
ENTRYPOINT ["headrace"]
