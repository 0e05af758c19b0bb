apiVersion: v2
name: batchmill
description: Batch LLM generation on a KubeRay RayService, with GPUs that scale from zero.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
