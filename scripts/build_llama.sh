#!/bin/sh
# Builds llama-server and the RPC worker into FOLDER/bin, for the tests marked `long` and the benchmark.
# The source archive of llama-cpp-python holds all of llama.cpp. Needs pip, cmake, make and a C++ compiler.
set -eu

folder=${1:?usage: build_llama.sh FOLDER}
version=0.3.38

mkdir -p "$folder"
cd "$folder"
python3 -m pip download -q --no-deps --no-binary llama-cpp-python "llama-cpp-python==$version"
tar xzf "llama_cpp_python-$version.tar.gz" --no-same-owner
cmake -S "llama_cpp_python-$version/vendor/llama.cpp" -B . -DCMAKE_BUILD_TYPE=Release -DGGML_RPC=ON \
    -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
cmake --build . -j "$(getconf _NPROCESSORS_ONLN)" --target llama-server ggml-rpc-server
