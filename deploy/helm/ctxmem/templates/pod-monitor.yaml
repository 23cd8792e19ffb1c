{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "ctxmem.metadata" . | nindent 2 }}
    {{- range $name, $value := .Values.podMonitor.labels }}
    {{ quote $name }}: {{ quote $value }}
    {{- end }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "ctxmem.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ quote .Values.podMonitor.interval }}
      authorization:
        credentials: { name: {{ quote .Values.tokenSecretName }}, key: monitor.token }
      {{- if .Values.tls.enabled }}
      scheme: https
      tlsConfig:
        serverName: {{ include "ctxmem.host" . | quote }}
        ca:
          secret: { name: {{ quote .Values.tls.secretName }}, key: ca.crt }
      {{- end }}
{{- end }}
