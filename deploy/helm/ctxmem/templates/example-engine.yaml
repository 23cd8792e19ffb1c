{{- if .Values.exampleEngine.enabled }}
{{- $v := .Values }}
{{- $host := include "ctxmem.host" . }}
{{- $settings := dict "address" (printf "%s:%d" $host (int $v.port)) "token_file" "/etc/ctxmem/token" }}
{{- if $v.tls.enabled }}
{{- $settings = merge $settings (dict "tls_ca" "/etc/ctxmem/ca.crt" "tls_server_name" $host) }}
{{- end }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "ctxmem.name" . }}-example-engine
  namespace: {{ .Release.Namespace | quote }}
spec:
  {{- if include "ctxmem.onHost" . }}
  # Shared memory with the node on this host needs its network namespace.
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  tolerations: {{ toJson $v.tolerations }}
  enableServiceLinks: false
  containers:
    - name: vllm
      image: {{ quote $v.exampleEngine.image }}
      command: [vllm, serve, {{ quote $v.exampleEngine.model }}]
      args:
        - --kv-transfer-config
        - {{ dict "kv_connector" "CtxmemConnector" "kv_connector_module_path" "ctxmem.connectors.vllm" "kv_role" "kv_both" "kv_load_failure_policy" "recompute" "kv_connector_extra_config" $settings | toJson | quote }}
      resources:
        limits:
          nvidia.com/gpu: 1
          {{- with $v.rdma.resource }}
          {{ quote . }}: {{ $v.rdma.count }}
          {{- end }}
      volumeMounts:
        - { name: ctxmem, mountPath: /etc/ctxmem, readOnly: true }
  volumes:
    - name: ctxmem
      projected:
        sources:
          - secret:
              name: {{ quote $v.tokenSecretName }}
              items: [{ key: {{ printf "%s.token" $v.exampleEngine.tenant | quote }}, path: token }]
          {{- if $v.tls.enabled }}
          - secret:
              name: {{ quote $v.tls.secretName }}
              items: [{ key: ca.crt, path: ca.crt }]
          {{- end }}
{{- end }}
