apiVersion: v2
name: triton-gateway
description: NVIDIA Triton Inference Server behind triton-gateway
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0" # for restartable init containers
