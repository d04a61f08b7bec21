#!/bin/sh
# Programs that use the server's API in its tests: a browser, and client libraries. Those have a venv of their own,
# so that their many requirements never decide a version that ddpctl is tested with.
set -eu

venv=${DDPCTL_TOOLS:-/opt/ddpctl-tools}/clients

if ! command -v chromium >/dev/null; then
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core
fi

if [ ! -f "$venv/ready" ]; then
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install -q openai==3.76.1 anthropic==2.25.0 langchain-openai==1.8.11 litellm==1.114.2 \
        'pydantic-ai-slim[openai]==2.82.0'
    touch "$venv/ready"
fi
