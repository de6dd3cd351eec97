#!/usr/bin/env bash
# Installs a trainer, or Ray, on a CPU, for tests, unless it is there already. Needs Python 3.11 on x86_64.
#   verl    verl 0.9.1 beside Rolltap, and SkyRL's generator code in DIR/skyrl
#   tinker  SkyRL's Tinker server on JAX, with the Tinker SDK that it speaks, beside Rolltap
#   ray     Ray Serve beside Rolltap
# One line of SkyRL is changed: on Python 3.11, its TypedDict must come from typing_extensions.
# Usage: environments.sh verl|tinker|ray DIR
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
kind=$1 dir=$2
py=$dir/venv/bin/python
stamp=$(cat "$0" "$root/pyproject.toml" | sha256sum)$root
[ "$(cat "$dir/installed" 2>/dev/null)" != "$stamp" ] || exit 0

install() { "$py" -m pip install --quiet --no-compile --disable-pip-version-check "$@"; }
mend_skyrl() { sed -i -E '/^from typing import /{s/, TypedDict//;s/$/\nfrom typing_extensions import TypedDict/}' "$1"; }

"${PYTHON:-python3}" -m venv "$dir/venv"
case $kind in
verl)
  install torch==2.13.0 verl==0.9.1 transformers==5.10.4 ray==2.61.0 --editable "${root}[verl]" pytest pytest-asyncio
  install --no-deps --upgrade --target "$dir/skyrl" skyrl==0.3.0 skyrl-gym==0.4.0 loguru==0.8.0 jaxtyping==0.3.11 wadler-lindig==0.1.8
  mend_skyrl "$dir/skyrl/skyrl/tinker/types.py"
  ;;
tinker)
  install torch==2.13.0 'skyrl[tinker,jax]==0.3.0' tinker==0.24.1 jax==0.10.2 flax==0.12.8 uv --editable "${root}[tinker]" pytest pytest-asyncio
  mend_skyrl "$dir"/venv/lib/python3*/site-packages/skyrl/tinker/types.py
  ;;
ray)
  install 'ray[serve]==2.61.0' --editable "${root}[ray]" openai psutil pytest pytest-asyncio
  ;;
*) echo "usage: $0 verl|tinker|ray DIR" >&2 && exit 2 ;;
esac
echo "$stamp" >"$dir/installed"
