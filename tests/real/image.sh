#!/usr/bin/env bash
# Builds the Dockerfile as localhost/rolltap, with no registry: pip reads wheels that are fetched beforehand.
# Usage: image.sh DIR
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
source "$root/tests/real/podman.sh" "$1"

"$root/.venv/bin/pip" wheel --quiet --wheel-dir wheels --constraint "$root/constraints.txt" "${root}[aws]" hatchling
rm wheels/rolltap-*.whl
podman build --pull-never --network none --format docker --volume "$PWD/wheels:/wheels:ro" --tag rolltap "$root"
