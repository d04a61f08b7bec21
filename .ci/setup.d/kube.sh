#!/bin/sh
# The Kubernetes control plane and kubectl, for the tests in tests/kube.
set -eu

tools=/opt/ddpctl-tools/kube

if [ ! -x "$tools/bin/kube-apiserver" ] || [ ! -x "$tools/bin/kubectl" ]; then
    micromamba create -y -q -p "$tools" -c conda-forge kubernetes-server=1.34 kubernetes-client=1.34
fi
