#!/usr/bin/env bash
# Installs a trainer, Ray, Harbor or an environment library beside Rolltap, for tests on a CPU, unless it is there already. Needs x86_64.
#   verl    verl 0.9.1
#   skyrl   SkyRL 0.5.0 with its Tinker server on JAX, and the Tinker SDK that it asks for. Needs Python 3.12.
#   slime   what slime's and Megatron's checkouts import, with the SGLang that slime pins and PyPI's router
#   ray     Ray Serve
#   harbor  Harbor, and the `aws` extra. Needs Python 3.12.
#   openenv    OpenEnv's server, without its web page, and Gymnasium. It needs mcp<2, and no Rolltap.
#   verifiers  the `verifiers` extra
# Usage: environments.sh verl|skyrl|slime|ray|harbor|openenv|verifiers DIR
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
kind=$1 dir=$2
py=$dir/venv/bin/python
stamp=$(cat "$0" "$root/pyproject.toml" | sha256sum)$root
[ "$(cat "$dir/installed" 2>/dev/null)" != "$stamp" ] || exit 0

install() { "$py" -m pip install --quiet --no-compile --disable-pip-version-check "$@"; }

python312() {
  for candidate in python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python; do
    "$candidate" -c pass 2>/dev/null && echo "$candidate" && return
  done
  echo "$kind needs Python 3.12. Put python3.12 on the PATH." >&2
  return 1
}

python=${PYTHON:-python3}
case $kind in skyrl | harbor) python=$(python312) ;; esac
"$python" -m venv "$dir/venv"
case $kind in
verl)
  install torch==2.13.0 verl==0.9.1 transformers==5.10.4 ray==2.61.0 --editable "${root}[verl]" pytest pytest-asyncio
  ;;
skyrl)
  # The packages after `uv` are those of its training extra that need no GPU.
  install 'skyrl[tinker,jax]==0.5.0' tinker==0.27.2 torch==2.14.1 jax==0.11.2 flax==0.12.12 uv \
    skyrl-gym==0.4.0 ray==2.57.0 hydra-core==1.3.4 jaxtyping loguru pybase64 tensordict torchdata \
    --editable "${root}[tinker]" pytest pytest-asyncio
  ;;
slime)
  install torch==2.13.0 transformers==5.10.4 'ray[default]==2.61.0' --editable "$root" pytest pytest-asyncio \
    sglang-router==0.3.2 accelerate datasets dill einops ipython omegaconf openai partial-json-parser psutil \
    pybase64 pylatexenc pyzmq sentencepiece tensorboard triton wandb
  install --no-deps sglang==0.5.15.post1 torchvision==0.28.0
  ;;
ray)
  install 'ray[serve]==2.61.0' --editable "${root}[ray]" openai psutil pytest pytest-asyncio
  ;;
harbor)
  install harbor==0.26.0 --editable "${root}[harbor,aws]" pytest pytest-asyncio
  ;;
openenv)
  install --no-deps openenv==0.10.0
  install --no-warn-conflicts fastapi 'fastmcp>=3,<4' gymnasium requests uvicorn websockets
  ;;
verifiers)
  install verifiers==0.4.0 --editable "${root}[verifiers]" pytest pytest-asyncio pytest-timeout
  ;;
*) echo "usage: $0 verl|skyrl|slime|ray|harbor|openenv|verifiers DIR" >&2 && exit 2 ;;
esac
echo "$stamp" >"$dir/installed"
