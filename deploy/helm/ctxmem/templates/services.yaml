# It is headless, since a client must reach the same node with each of its connections. That node
# tells it of the others.
apiVersion: v1
kind: Service
metadata:
  {{- include "ctxmem.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "ctxmem.selector" . | nindent 4 }}
  ports:
    - { name: data, port: {{ .Values.port }} }
    - { name: grpc, port: {{ add .Values.port 1 }} }
{{- if eq .Values.kind "StatefulSet" }}
---
# It gives each pod its name, also while the pod starts or drains.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ctxmem.name" . }}-nodes
  namespace: {{ .Release.Namespace | quote }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "ctxmem.selector" . | nindent 4 }}
{{- end }}
