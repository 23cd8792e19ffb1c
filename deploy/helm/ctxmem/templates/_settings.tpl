{{/* A JSON scalar or list is valid TOML too. Helm's toToml would write 4096 as 4096.0. */}}
{{- define "ctxmem.settings" -}}
{{- $v := .Values -}}
{{- $flash := list -}}
{{- range $i, $drive := $v.flash }}
{{- $flash = append $flash (printf "/mnt/flash%d/%s:%s" $i (include "ctxmem.folder" $) $drive.size) }}
{{- end }}
{{- $own := dict "listen" (printf "0.0.0.0:%d" (int $v.port)) "control_port" (add $v.port 1) "metrics_port" (add $v.port 2) "dram" $v.dram "state" "/var/lib/ctxmem/state" "flash" $flash "etcd" $v.etcd.urls "cluster" (include "ctxmem.name" .) }}
{{- if or $v.keepDram $v.hugePages.amount }}
{{- $_ := set $own "dram_file" "/mnt/dram/arena" }}
{{- end }}
{{- if not $v.rdma.resource }}
{{- $_ := set $own "rdma" "off" }}
{{- else if and $v.tls.enabled (not $v.rdma.encryption) }}
{{- fail "RDMA bypasses TLS: set rdma.encryption to \"external\" if the fabric encrypts it, or tls.enabled to false" }}
{{- end }}
{{- range $name, $value := mergeOverwrite $own $v.settings }}
{{- if kindIs "map" $value }}
{{- range $inner, $setting := $value }}
{{ $name | quote }}.{{ $inner | quote }} = {{ toJson $setting }}
{{- end }}
{{- else }}
{{ $name }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- if $v.tls.enabled }}

[tls]
ca = "/etc/ctxmem/tls/ca.crt"
cert = "/etc/ctxmem/tls/tls.crt"
key = "/etc/ctxmem/tls/tls.key"
server_name = {{ include "ctxmem.host" . | quote }}
rdma = {{ $v.rdma.encryption | default "off" | quote }}
{{- end }}
{{- if $v.etcd.secretName }}

[etcd_tls]
ca = "/etc/ctxmem/etcd/ca.crt"
cert = "/etc/ctxmem/etcd/tls.crt"
key = "/etc/ctxmem/etcd/tls.key"
{{- end }}
{{- range list "peers" "admin" "monitor" }}

[{{ . }}]
token_file = "/etc/ctxmem/tokens/{{ . }}.token"
{{- end }}
{{- range $v.tenants }}

[tenants.{{ .name | quote }}]
token_file = "/etc/ctxmem/tokens/{{ .name }}.token"
{{- range $name, $value := omit . "name" }}
{{ $name }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/*
Runs as root before the node, and gives it the directories that the kubelet has made. A DRAM file
that a pod left on this host before it ran on another may hold blocks that were purged meanwhile.
*/}}
{{- define "ctxmem.prepare" -}}
set -eu
for directory in "$@"; do install -d -o 7420 -g 7420 -m 700 "$directory"; done
if [ "$(cat /var/lib/ctxmem/host 2>/dev/null)" != "$HOST_NAME" ]; then
  rm -f /mnt/dram/arena
  echo "$HOST_NAME" >/var/lib/ctxmem/host
fi
{{- end }}
