#!/usr/bin/env bash
# Installs one agent framework or command line in an environment of its own, unless it is there already.
# The frameworks get Python 3.12, which OpenHands needs; the command lines need npm.
# Usage: environments.sh CLIENT DIR
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
client=$1 dir=$2/$1 uv=$2/uv/bin/uv
case $client in
langgraph) packages="langgraph==1.3.6 langchain==1.7.1 langchain-openai==1.8.11 --editable $root" ;;
openai-agents) packages="openai-agents==0.28.0" ;;
smolagents) packages="smolagents[openai]==1.26.0" ;;
google-adk) packages="google-adk==2.17.1 litellm==1.114.2" ;;
pydantic-ai) packages="pydantic-ai-slim[openai]==2.82.0" ;;
openhands) packages="openhands-sdk==1.58.2 openhands-tools==1.58.2" ;;
claude-code) packages="@anthropic-ai/claude-code@2.1.358" ;;
codex) packages="@openai/codex@0.177.3" ;;
*) echo "$0: there is no client called $client" >&2 && exit 2 ;;
esac
[ "$(cat "$dir/installed" 2>/dev/null)" != "$packages" ] || exit 0

set -f # The lists are split on spaces, and their brackets are not patterns.
if [[ $packages == @* ]]; then
  npm install --global --prefix "$dir" --no-audit --no-fund --loglevel error $packages
else
  [ -x "$uv" ] || python3 -m pip install --quiet --disable-pip-version-check --target "$2/uv" uv
  # uv does not see a pyenv version that is not the active one.
  "$uv" venv --quiet --clear --python "$(pyenv prefix 3.12 2>/dev/null || echo 3.12)" "$dir"
  "$uv" pip install --quiet --python "$dir" $packages
fi
echo "$packages" >"$dir/installed"
