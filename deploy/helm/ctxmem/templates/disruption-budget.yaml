{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "ctxmem.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "ctxmem.selector" . | nindent 6 }}
  {{- if eq .Values.kind "DaemonSet" }}
  minAvailable: {{ .Values.podDisruptionBudget.minAvailable }}
  {{- else }}
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  {{- end }}
{{- end }}
