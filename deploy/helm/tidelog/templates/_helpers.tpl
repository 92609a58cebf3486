{{- define "tidelog.labels" -}}
app.kubernetes.io/name: tidelog
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{/* Takes a dict with `root` and `shard`. A cluster without shards is labelled as shard 1. */}}
{{- define "tidelog.shardLabels" -}}
{{ include "tidelog.labels" .root }}
app.kubernetes.io/component: node
tidelog/shard: {{ .shard | quote }}
{{- end }}

{{- define "tidelog.domain" -}}
{{ .Release.Name }}-nodes.{{ .Release.Namespace }}.svc
{{- end }}

{{/* The addresses of a shard's nodes. Takes `root`, `shard`, `port` and optionally `withIds`. */}}
{{- define "tidelog.addresses" -}}
{{- range $id := untilStep 1 (add1 .root.Values.replicas | int) 1 -}}
{{ if gt $id 1 }},{{ end }}{{ if $.withIds }}{{ $id }}={{ end -}}
{{ $.root.Release.Name }}-{{ $.shard }}-{{ $id }}.{{ include "tidelog.domain" $.root }}:{{ $.port }}
{{- end -}}
{{- end }}

{{/* The fields that the pods of the nodes and of the job share. */}}
{{- define "tidelog.podSpec" -}}
# A Service named tidelog would otherwise set TIDELOG_PORT.
enableServiceLinks: false
automountServiceAccountToken: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
volumes:
  - name: tmp
    emptyDir: {}
  - name: secrets
    secret:
      secretName: {{ .Values.auth.existingSecret | default .Release.Name }}
      defaultMode: 0440
  {{- with .Values.tls.existingSecret }}
  - name: tls
    secret:
      secretName: {{ . }}
      defaultMode: 0440
  {{- end }}
{{- end }}

{{/* The fields that both containers share. It ends within `volumeMounts`. */}}
{{- define "tidelog.container" -}}
{{- $repository := required "set image.repository to your build of the Dockerfile" .Values.image.repository -}}
image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  - {name: secrets, mountPath: /secrets, readOnly: true}
  {{- if .Values.tls.existingSecret }}
  - {name: tls, mountPath: /tls, readOnly: true}
  {{- end }}
{{- end }}

{{/* The variables that both `tidelog serve` and the other commands read. */}}
{{- define "tidelog.credentials" -}}
- {name: TIDELOG_PASSWORD_FILE, value: /secrets/password}
{{- if .Values.tls.existingSecret }}
- {name: TIDELOG_TLS_CERT, value: /tls/tls.crt}
- {name: TIDELOG_TLS_KEY, value: /tls/tls.key}
- {name: TIDELOG_TLS_CA, value: /tls/ca.crt}
{{- end }}
{{- end }}
