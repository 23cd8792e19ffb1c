apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "ctxmem.metadata" . | nindent 2 }}
data:
  ctxmem.toml: |
    {{- include "ctxmem.settings" . | trim | nindent 4 }}
