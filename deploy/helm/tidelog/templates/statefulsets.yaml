{{- $shardCount := max .Values.shards 1 | int }}
{{- if not .Values.confirmResize }}
{{- if lookup "apps/v1" "StatefulSet" .Release.Namespace (printf "%s-%d" .Release.Name (add1 $shardCount)) }}
{{- fail "this would stop a shard: first run `tidelog shards remove N`, then set confirmResize=true" }}
{{- end }}
{{- $first := lookup "apps/v1" "StatefulSet" .Release.Namespace (printf "%s-1" .Release.Name) }}
{{- if and $first (ne (int $first.spec.replicas) (int .Values.replicas)) }}
{{- fail "changing replicas also needs `tidelog members`: see docs/kubernetes.md, and set confirmResize=true" }}
{{- end }}
{{- end }}

{{- $options := dict "tls-optional" .Values.tls.optional "tls-client-certs" .Values.tls.clientCertificates }}
{{- with .Values.archive }}
{{- $options = merge $options (dict "archive" .url "archive-endpoint" .endpoint "archive-region" .region "archive-retention" .retention "archive-iam-role" .iamRole) }}
{{- end }}
{{- $options = mergeOverwrite $options .Values.options }}

{{- range $shard := untilStep 1 (add1 $shardCount | int) 1 }}
{{- $labels := include "tidelog.shardLabels" (dict "root" $ "shard" $shard) | fromYaml | toJson }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $.Release.Name }}-{{ $shard }}
  labels: {{ $labels }}
spec:
  serviceName: {{ $.Release.Name }}-nodes
  replicas: {{ $.Values.replicas }}
  # A pod's index is its node ID.
  ordinals: {start: 1}
  # No node is ready until a majority runs.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations: {{ toJson $.Values.podAnnotations }}
    spec:
      {{- include "tidelog.podSpec" $ | nindent 6 }}
      {{- with $.Values.serviceAccountName }}
      serviceAccountName: {{ . }}
      {{- end }}
      affinity:
        podAntiAffinity:
          {{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (fromJson $labels)) }}
          {{- if eq $.Values.antiAffinity "required" }}
          requiredDuringSchedulingIgnoredDuringExecution: [{{ toJson $term }}]
          {{- else }}
          preferredDuringSchedulingIgnoredDuringExecution:
            - {weight: 100, podAffinityTerm: {{ toJson $term }}}
          {{- end }}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ $labels }}
      containers:
        - name: tidelog
          {{- include "tidelog.container" $ | nindent 10 }}
            - {name: data, mountPath: /data}
          args: [serve]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: TIDELOG_ID
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
            # The root of a volume may contain lost+found.
            - {name: TIDELOG_DATA, value: /data/node}
            - name: TIDELOG_PEERS
              value: {{ include "tidelog.addresses" (dict "root" $ "shard" $shard "port" 9379 "withIds" true) }}
            - {name: TIDELOG_PEER_SECRET_FILE, value: /secrets/peer-secret}
            # For `kubectl exec POD -- tidelog ...`.
            - name: TIDELOG_ADDRESS
              value: $(POD_NAME).{{ include "tidelog.domain" $ }}:7379
            - name: TIDELOG_HTTP_HOST
              value: {{ $.Release.Name }},{{ $.Release.Name }}.{{ $.Release.Namespace }}.svc
            {{- include "tidelog.credentials" $ | nindent 12 }}
            {{- if $.Values.shards }}
            - {name: TIDELOG_SHARD, value: {{ quote $shard }}}
            - name: TIDELOG_JOIN
              value: {{ include "tidelog.addresses" (dict "root" $ "shard" 1 "port" 9379) }}
            {{- else }}
            - {name: TIDELOG_SENTINEL, value: "0.0.0.0:26379"}
            {{- end }}
            {{- range $name, $value := $options }}
            {{- if not (has (toString $value) (list "" "false")) }}
            - name: TIDELOG_{{ $name | upper | replace "-" "_" }}
              # Helm would print a large number with an exponent.
              value: {{ ternary (int64 $value) $value (kindIs "float64" $value) | quote }}
            {{- end }}
            {{- end }}
          {{- with $.Values.archive.existingSecret }}
          envFrom: [{secretRef: {name: {{ . }}}}]
          {{- end }}
          ports:
            - {name: resp, containerPort: 6379}
            - {name: grpc, containerPort: 7379}
            - {name: http, containerPort: 8379}
            - {name: peer, containerPort: 9379}
            - {name: sentinel, containerPort: 26379}
          resources: {{ toJson $.Values.resources }}
          # The port opens once the log has been read.
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
            failureThreshold: 300
          {{- $scheme := ternary "HTTPS" "HTTP" (ne $.Values.tls.existingSecret "") }}
          livenessProbe:
            {{- if $.Values.tls.clientCertificates }}
            tcpSocket: {port: http}
            {{- else }}
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            {{- end }}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            {{- if $.Values.tls.clientCertificates }}
            # The kubelet presents no certificate.
            exec: {command: [python, -m, tidelog_node.frontends.http.probe]}
            {{- else }}
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            {{- end }}
            periodSeconds: 3
            timeoutSeconds: 5
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $.Values.storage.className }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ $.Values.storage.size }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ $shard }}
  labels: {{ $labels }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ $labels }}
{{- end }}
