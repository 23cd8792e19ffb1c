{{- define "ctxmem.name" -}}
{{- ternary .Release.Name (printf "%s-ctxmem" .Release.Name) (contains "ctxmem" .Release.Name) | trunc 46 | trimSuffix "-" -}}
{{- end }}

{{/* What engines connect to, and the one name that the certificate needs. */}}
{{- define "ctxmem.host" -}}
{{ include "ctxmem.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "ctxmem.selector" -}}
app.kubernetes.io/name: ctxmem
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "ctxmem.metadata" -}}
name: {{ include "ctxmem.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "ctxmem.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "ctxmem.image" -}}
{{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}

{{/* Not empty if the nodes use the host's network. */}}
{{- define "ctxmem.onHost" -}}
{{- if ternary .Values.hostNetwork (eq .Values.kind "DaemonSet") (kindIs "bool" .Values.hostNetwork) }}true{{ end -}}
{{- end }}

{{/* The name of this release's directory on a host. */}}
{{- define "ctxmem.folder" -}}
{{ .Release.Namespace }}.{{ include "ctxmem.name" . }}
{{- end }}
