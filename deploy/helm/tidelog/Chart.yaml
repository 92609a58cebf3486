apiVersion: v2
name: tidelog
description: Redis Streams that never lose an acknowledged entry
version: 0.2.0
appVersion: 0.2.0
# For StatefulSet ordinals that start at 1, and the label with a pod's index.
kubeVersion: ">=1.32.0-0"
