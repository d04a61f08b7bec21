#!/bin/sh
# conda-forge's llama.cpp, which has no RPC and so serves from one host. The tests marked `long` need a build with RPC.
set -eu

tools=${DDPCTL_TOOLS:-/opt/ddpctl-tools}

[ -x "$tools/llama/bin/llama-server" ] || micromamba create -y -q -p "$tools/llama" -c conda-forge "llama.cpp=9222=cpu*"

if [ -n "${DDPCTL_LONG:-}" ] && [ ! -x "$tools/llama-rpc/bin/ggml-rpc-server" ]; then
    apt-get install -y -qq --no-install-recommends cmake make g++ >/dev/null
    sh "$(dirname "$0")/../../scripts/build_llama.sh" "$tools/llama-rpc"
fi
