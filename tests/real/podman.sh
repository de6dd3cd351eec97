#!/usr/bin/env bash
# Sets Podman up to keep everything in DIR, with no registry: Debian's Python stands in for python:3.12-slim.
# Needs root, podman, runc and mmdebstrap.
# Usage: podman.sh DIR
set -euo pipefail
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

base=python:3.12-slim
if ! podman image exists "$base"; then
  mmdebstrap --quiet --variant=apt --include=python3-venv,python-is-python3,tmux bookworm base.tar
  podman import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' --change 'ENV PIP_NO_INDEX=1' \
    --change 'ENV PIP_FIND_LINKS=/wheels' base.tar "docker.io/library/$base"
  rm base.tar
fi
