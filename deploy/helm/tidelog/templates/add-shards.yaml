{{- if gt (int .Values.shards) 1 }}
# Gives new shards their slots. It has no effect on a shard that has them.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-add-shards
  labels: {{- include "tidelog.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  template:
    spec:
      {{- include "tidelog.podSpec" . | nindent 6 }}
      restartPolicy: OnFailure
      containers:
        - name: tidelog
          {{- include "tidelog.container" . | nindent 10 }}
          args:
            - shards
            - add
            - --no-wait
            - --timeout=240
            {{- range untilStep 2 (add1 .Values.shards | int) 1 }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: TIDELOG_ADDRESS
              value: {{ include "tidelog.addresses" (dict "root" . "shard" 1 "port" 7379) }}
            {{- include "tidelog.credentials" . | nindent 12 }}
{{- end }}
