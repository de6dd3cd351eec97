#!/usr/bin/env bash
# Builds the Dockerfile as localhost/rolltap, with no registry: Debian's Python stands in for the base image, and
# pip reads wheels that are fetched beforehand. Podman keeps everything in DIR. Needs root, podman, runc and mmdebstrap.
# Usage: image.sh DIR
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
mkdir -p "$1"
cd "$1"

export CONTAINERS_CONF=$PWD/containers.conf CONTAINERS_STORAGE_CONF=$PWD/storage.conf
# Podman's defaults fail in some virtual machines.
cat >"$CONTAINERS_CONF" <<END
[engine]
runtime = "runc"
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
END
cat >"$CONTAINERS_STORAGE_CONF" <<END
[storage]
driver = "overlay"
graphroot = "$PWD/images"
runroot = "$PWD/run"
END

base=$(sed -n 's/^FROM \([^ ]*\)$/\1/p' "$root/Dockerfile")
if ! podman image exists "$base"; then
  mmdebstrap --quiet --variant=apt --include=python3-venv,python-is-python3 bookworm base.tar
  podman import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' --change 'ENV PIP_NO_INDEX=1' \
    --change 'ENV PIP_FIND_LINKS=/wheels' base.tar "docker.io/library/$base"
  rm base.tar
fi
"$root/.venv/bin/pip" wheel --quiet --wheel-dir wheels --constraint "$root/constraints.txt" "${root}[aws]" hatchling
rm wheels/rolltap-*.whl
podman build --pull-never --network none --format docker --volume "$PWD/wheels:/wheels:ro" --tag rolltap "$root"
