{{- if not .Values.auth.existingSecret }}
{{- $existing := (lookup "v1" "Secret" .Release.Namespace .Release.Name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "tidelog.labels" . | nindent 4 }}
  annotations:
    # The volumes outlive the release too.
    helm.sh/resource-policy: keep
data:
  {{- range list "password" "peer-secret" }}
  {{ . }}: {{ get $existing . | default (randAlphaNum 40 | b64enc) }}
  {{- end }}
{{- end }}
