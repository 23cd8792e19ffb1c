{{- $v := .Values }}
{{- $name := include "ctxmem.name" . }}
{{- $folder := include "ctxmem.folder" . }}
{{- $daemons := eq $v.kind "DaemonSet" }}
{{- $scheme := ternary "HTTPS" "HTTP" $v.tls.enabled }}
{{- define "ctxmem.dataMounts" }}
- { name: state, mountPath: /var/lib/ctxmem }
- { name: dram, mountPath: /mnt/dram }
{{- range $i, $_ := .Values.flash }}
- { name: flash{{ $i }}, mountPath: /mnt/flash{{ $i }} }
{{- end }}
{{- end }}
{{- define "ctxmem.claim" }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ required "each flash volume of a StatefulSet needs a request" .request | quote }}
{{- end }}
{{- define "ctxmem.hugePages" }}
{{- with .Values.hugePages.amount }}
hugepages-{{ $.Values.hugePages.size }}: {{ . }}
{{- end }}
{{- end -}}
apiVersion: apps/v1
kind: {{ $v.kind }}
metadata:
  {{- include "ctxmem.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "ctxmem.selector" . | nindent 6 }}
  minReadySeconds: 10
  {{- if $daemons }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: { maxUnavailable: 1 }
  {{- else }}
  replicas: {{ $v.replicas }}
  serviceName: {{ $name }}-nodes
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata: { name: state }
      {{- include "ctxmem.claim" $v.state | trim | nindent 6 }}
    {{- range $i, $drive := $v.flash }}
    - metadata: { name: flash{{ $i }} }
      {{- include "ctxmem.claim" $drive | trim | nindent 6 }}
    {{- end }}
  {{- end }}
  template:
    metadata:
      labels:
        {{- include "ctxmem.selector" . | nindent 8 }}
      annotations:
        # Changed settings roll the pods. Tokens and certificates need no restart.
        checksum/settings: {{ include "ctxmem.settings" . | sha256sum }}
    spec:
      nodeSelector: {{ toJson $v.nodeSelector }}
      tolerations: {{ toJson $v.tolerations }}
      imagePullSecrets: {{ toJson $v.image.pullSecrets }}
      priorityClassName: {{ quote $v.priorityClassName }}
      {{- if not $daemons }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  {{- include "ctxmem.selector" . | nindent 18 }}
      {{- end }}
      {{- if include "ctxmem.onHost" . }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Above drain_timeout, so that DRAM is written out.
      terminationGracePeriodSeconds: {{ add (get $v.settings "drain_timeout" | default 20) 70 }}
      securityContext:
        fsGroup: 7420
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: directories
          image: {{ include "ctxmem.image" . }}
          imagePullPolicy: {{ $v.image.pullPolicy }}
          command:
            - sh
            - -c
            - {{ include "ctxmem.prepare" . | toJson }}
            - prepare
            - /var/lib/ctxmem/state
            - /mnt/dram
            {{- range $i, $_ := $v.flash }}
            - /mnt/flash{{ $i }}/{{ $folder }}
            {{- end }}
          env:
            - { name: HOST_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
          resources:
            limits:
              cpu: 100m
              memory: 64Mi
              {{- include "ctxmem.hugePages" . | trim | nindent 14 }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN, FOWNER, DAC_OVERRIDE] }
          volumeMounts:
            {{- include "ctxmem.dataMounts" . | trim | nindent 12 }}
      containers:
        - name: node
          image: {{ include "ctxmem.image" . }}
          imagePullPolicy: {{ $v.image.pullPolicy }}
          args:
            - serve
            - --config=/etc/ctxmem/settings/ctxmem.toml
            {{- if $daemons }}
            - --advertise=$(POD_IP)
            {{- else }}
            - --advertise=$(POD_NAME).{{ $name }}-nodes.{{ .Release.Namespace }}.svc
            {{- end }}
          env:
            - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
          envFrom: {{ toJson $v.envFrom }}
          ports:
            - { name: data, containerPort: {{ $v.port }} }
            - { name: grpc, containerPort: {{ add $v.port 1 }} }
            - { name: metrics, containerPort: {{ add $v.port 2 }} }
          startupProbe:
            httpGet: { path: /readyz, port: metrics, scheme: {{ $scheme }} }
            periodSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: { path: /healthz, port: metrics, scheme: {{ $scheme }} }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: metrics, scheme: {{ $scheme }} }
            timeoutSeconds: 5
          resources:
            limits:
              cpu: {{ quote $v.cpu }}
              memory: {{ quote $v.memory }}
              {{- include "ctxmem.hugePages" . | trim | nindent 14 }}
              {{- with $v.rdma.resource }}
              {{ quote . }}: {{ $v.rdma.count }}
              {{- end }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 7420
            runAsGroup: 7420
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: settings, mountPath: /etc/ctxmem/settings, readOnly: true }
            - { name: tokens, mountPath: /etc/ctxmem/tokens, readOnly: true }
            {{- if $v.tls.enabled }}
            - { name: tls, mountPath: /etc/ctxmem/tls, readOnly: true }
            {{- end }}
            {{- if $v.etcd.secretName }}
            - { name: etcd, mountPath: /etc/ctxmem/etcd, readOnly: true }
            {{- end }}
            {{- include "ctxmem.dataMounts" . | trim | nindent 12 }}
      volumes:
        - { name: settings, configMap: { name: {{ $name }} } }
        - { name: tokens, secret: { secretName: {{ quote $v.tokenSecretName }}, defaultMode: 0440 } }
        {{- if $v.tls.enabled }}
        - { name: tls, secret: { secretName: {{ quote $v.tls.secretName }}, defaultMode: 0440 } }
        {{- end }}
        {{- with $v.etcd.secretName }}
        - { name: etcd, secret: { secretName: {{ quote . }}, defaultMode: 0440 } }
        {{- end }}
        - name: dram
          {{- if $v.keepDram }}
          hostPath:
            path: {{ printf "%s/%s" (ternary $v.hugePages.hostPath "/dev/shm" (ne $v.hugePages.amount "")) $folder | quote }}
            type: DirectoryOrCreate
          {{- else }}
          emptyDir: { medium: {{ ternary (printf "HugePages-%s" $v.hugePages.size) "Memory" (ne $v.hugePages.amount "") }} }
          {{- end }}
        {{- if $daemons }}
        - name: state
          hostPath: { path: {{ printf "%s/%s" $v.state.hostPath $folder | quote }}, type: DirectoryOrCreate }
        {{- range $i, $drive := $v.flash }}
        # `Directory` keeps a node off a host that lacks the drive's mount point.
        - name: flash{{ $i }}
          hostPath: { path: {{ required "each flash volume of a DaemonSet needs a hostPath" $drive.hostPath | quote }}, type: Directory }
        {{- end }}
        {{- end }}
