{{- if and .Values.tls.enabled .Values.tls.certManager.enabled }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "ctxmem.metadata" . | nindent 2 }}
spec:
  secretName: {{ quote .Values.tls.secretName }}
  issuerRef: {{ toJson .Values.tls.certManager.issuerRef }}
  dnsNames: [{{ include "ctxmem.host" . | quote }}]
  usages: [digital signature, server auth, client auth]
  privateKey: { algorithm: ECDSA, size: 256 }
{{- end }}
