#!/usr/bin/env bash
# Builds localhost/rolltap-agents, with no registry: Claude Code, Codex and the sandbox's server on the base image.
# Usage: images.sh PODMAN_DIR CLIENTS_DIR
set -euo pipefail
root=$(cd "$(dirname "$0")/../../.." && pwd)
for client in claude-code codex; do bash "$root/tests/clients/environments.sh" $client "$2"; done
source "$root/tests/real/podman.sh" "$1"

stamp=$(cat "$root/tests/real/harbor/images.sh" "$2"/{claude-code,codex}/installed "$root"/agent/rolltap_agent/*.py | sha256sum)
[ "$(cat agents-built 2>/dev/null)" != "$stamp" ] || exit 0
rm -rf agents && mkdir -p agents/bin
cp "$2/claude-code/bin/claude" "$2"/codex/lib/node_modules/@openai/codex/node_modules/@openai/*/vendor/*/bin/* agents/bin
# Debian 12 has Python 3.11.
"$root/.venv/bin/pip" install --quiet --python-version 3.11 --only-binary :all: --target agents/packages \
  --constraint "$root/constraints.txt" bedrock-agentcore
cp -r "$root/agent/rolltap_agent" agents/packages
cat >agents/Dockerfile <<END
FROM docker.io/library/python:3.12-slim
COPY bin /usr/local/bin
COPY packages /usr/local/lib/python3.11/dist-packages
ENV DOCKER_CONTAINER=1
CMD ["python", "-m", "rolltap_agent.sandbox"]
END
podman build --quiet --pull-never --network none --tag rolltap-agents agents
rm -rf agents
echo "$stamp" >agents-built
