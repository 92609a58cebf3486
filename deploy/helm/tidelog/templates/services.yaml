# Clients connect to any ready node through this.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "tidelog.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "tidelog.labels" . | nindent 4 }}
    app.kubernetes.io/component: node
  ports:
    - {name: resp, port: 6379}
    - {name: grpc, port: 7379}
    - {name: http, port: 8379}
    {{- if not .Values.shards }}
    - {name: sentinel, port: 26379}
    {{- end }}
---
# Gives each node a stable name. Peers must find each other before any of them is ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-nodes
  labels: {{- include "tidelog.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "tidelog.labels" . | nindent 4 }}
    app.kubernetes.io/component: node
  ports:
    - {name: peer, port: 9379}
