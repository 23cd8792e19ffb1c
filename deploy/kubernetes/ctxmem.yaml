# A node on each host labelled ctxmem/node=true. docs/kubernetes.md has the steps, and the Secret.
apiVersion: v1
kind: Namespace
metadata:
  name: ctxmem
  labels:
    # For the host's network and its drives.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: ctxmem
  namespace: ctxmem
data:
  ctxmem.toml: |
    listen = "0.0.0.0:7420"
    control_port = 7421
    metrics_port = 7422
    dram = "48GiB"
    flash = ["/mnt/flash:1TB"]
    etcd = ["https://etcd.ctxmem.svc:2379"]

    [tls]
    ca = "/etc/ctxmem/secrets/ca.pem"
    cert = "/etc/ctxmem/secrets/node.pem"
    key = "/etc/ctxmem/secrets/node.key"
    # RDMA bypasses TLS, so it is off until this says that the fabric encrypts it.
    # rdma = "external"

    [etcd_tls]
    ca = "/etc/ctxmem/secrets/etcd-ca.pem"
    cert = "/etc/ctxmem/secrets/etcd.pem"
    key = "/etc/ctxmem/secrets/etcd.key"

    [peers]
    token_file = "/etc/ctxmem/secrets/peers.token"

    [admin]
    token_file = "/etc/ctxmem/secrets/admin.token"

    [monitor]
    token_file = "/etc/ctxmem/secrets/monitor.token"

    [tenants.default]
    token_file = "/etc/ctxmem/secrets/default.token"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ctxmem
  namespace: ctxmem
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ctxmem
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  minReadySeconds: 10
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ctxmem
    spec:
      nodeSelector:
        ctxmem/node: "true"
      # RoCE needs the host's addresses, and shared memory the engine's network namespace.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      # Above drain_timeout, so that DRAM is written out.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 7420
        runAsGroup: 7420
        fsGroup: 7420
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: node
          image: ctxmem:0.2.0
          args: [serve, --config, /etc/ctxmem/settings/ctxmem.toml, --advertise, $(HOST_NAME)]
          env:
            - name: HOST_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - { name: data, containerPort: 7420 }
            - { name: grpc, containerPort: 7421 }
            - { name: metrics, containerPort: 7422 }
          startupProbe:
            httpGet: { path: /readyz, port: metrics, scheme: HTTPS }
            periodSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: { path: /healthz, port: metrics, scheme: HTTPS }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: metrics, scheme: HTTPS }
            timeoutSeconds: 5
          resources:
            limits:
              # Whole cores and equal requests let the CPU and topology managers pin it.
              cpu: "8"
              memory: 64Gi
              # For RDMA, the resource of your device plugin:
              # rdma/hca_shared_devices_a: 1
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: settings, mountPath: /etc/ctxmem/settings, readOnly: true }
            - { name: secrets, mountPath: /etc/ctxmem/secrets, readOnly: true }
            - { name: state, mountPath: /var/lib/ctxmem }
            - { name: flash, mountPath: /mnt/flash }
      volumes:
        - name: settings
          configMap: { name: ctxmem }
        - name: secrets
          secret: { secretName: ctxmem, defaultMode: 0440 }
        # Both must belong to user 7420. `Directory` keeps a node off a drive that is not mounted.
        - name: state
          hostPath: { path: /var/lib/ctxmem, type: Directory }
        - name: flash
          hostPath: { path: /mnt/nvme0/ctxmem, type: Directory }
