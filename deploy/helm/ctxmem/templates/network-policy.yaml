{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "ctxmem.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "ctxmem.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: data }, { port: grpc }]
      from:
        - podSelector:
            matchLabels:
              {{- include "ctxmem.selector" . | nindent 14 }}
        {{- toYaml .Values.networkPolicy.clients | nindent 8 }}
    {{- with .Values.networkPolicy.monitors }}
    - ports: [{ port: metrics }]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
