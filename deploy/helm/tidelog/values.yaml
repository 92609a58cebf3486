image:
  # Required. Build the repository's Dockerfile, and push it to your registry.
  repository: ""
  # The chart's appVersion by default.
  tag: ""
  pullSecrets: []

# 0 is one cluster without shards. Raising it adds shards and moves slots to them.
shards: 0
# The nodes of each shard.
replicas: 3
# An upgrade that changes `replicas` or lowers `shards` fails without this. See docs/kubernetes.md.
confirmResize: false

storage:
  size: 20Gi
  # The cluster's default class if empty. It must honour fsync.
  className: ""

resources:
  requests:
    cpu: "1"
    # The heap stays under about 1 GiB. The rest is the page cache of the data file.
    memory: 2Gi

# "required" keeps the nodes of a shard on different machines. "preferred" allows sharing one.
antiAffinity: required
nodeSelector: {}
tolerations: []
podAnnotations: {}
serviceAccountName: ""

auth:
  # A Secret with the keys `password` and `peer-secret`. If empty, the chart generates one.
  existingSecret: ""

tls:
  # A Secret with the keys `tls.crt`, `tls.key` and `ca.crt`, as cert-manager writes it.
  # TLS is off if this is empty.
  existingSecret: ""
  # Also allow connections without TLS, while turning it on.
  optional: false
  clientCertificates: false

archive:
  # s3://BUCKET/PREFIX. There is no continuous backup if this is empty.
  url: ""
  endpoint: ""
  region: ""
  retention: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  existingSecret: ""
  # Use the IAM role of `serviceAccountName` or of the machine instead.
  iamRole: false

# Any other option of `tidelog serve`, such as `log-format: json`.
options: {}
