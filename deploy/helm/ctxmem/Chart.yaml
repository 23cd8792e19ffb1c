apiVersion: v2
name: ctxmem
description: The context-memory tier for LLM inference
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
