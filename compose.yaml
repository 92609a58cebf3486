# Three Tidelog nodes: `docker compose up`. See docs/compose.md.

x-node: &node
  image: ${TIDELOG_IMAGE:-tidelog:local}
  pull_policy: never
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-environment: &environment
  TIDELOG_PEERS: 1=node1:9379,2=node2:9379,3=node3:9379
  TIDELOG_SENTINEL: 0.0.0.0:26379
  # If unset, these two are generated at the first start and stored in the `secrets` volume.
  TIDELOG_PASSWORD: ${TIDELOG_PASSWORD:-}
  TIDELOG_PEER_SECRET: ${TIDELOG_PEER_SECRET:-}
  # Continuous backup is off unless TIDELOG_ARCHIVE is set.
  TIDELOG_ARCHIVE: ${TIDELOG_ARCHIVE:-}
  TIDELOG_ARCHIVE_ENDPOINT: ${TIDELOG_ARCHIVE_ENDPOINT:-}
  TIDELOG_ARCHIVE_REGION: ${TIDELOG_ARCHIVE_REGION:-}
  AWS_ACCESS_KEY_ID: ${ARCHIVE_ACCESS_KEY_ID:-}
  AWS_SECRET_ACCESS_KEY: ${ARCHIVE_SECRET_ACCESS_KEY:-}

# TIDELOG_ADVERTISE is the addresses that clients are told to connect to, so it must match `ports`.
services:
  node1:
    <<: *node
    build:
      context: .
      # Each build argument is passed only if it is set in your environment.
      args: [BASE_IMAGE, PIP_INDEX_URL, PIP_EXTRA_INDEX_URL, PIP_TRUSTED_HOST]
    environment:
      <<: *environment
      TIDELOG_ID: "1"
      TIDELOG_ADVERTISE: ${TIDELOG_ADVERTISE-resp=127.0.0.1:6379,grpc=127.0.0.1:7379,http=127.0.0.1:8379,sentinel=127.0.0.1:26379}
    ports: ["127.0.0.1:6379:6379", "127.0.0.1:7379:7379", "127.0.0.1:8379:8379", "127.0.0.1:26379:26379"]
    volumes: ["data1:/data", "secrets:/secrets"]

  node2:
    <<: *node
    depends_on: [node1] # node1 builds the image.
    environment:
      <<: *environment
      TIDELOG_ID: "2"
      TIDELOG_ADVERTISE: ${TIDELOG_ADVERTISE-resp=127.0.0.1:6380,grpc=127.0.0.1:7380,http=127.0.0.1:8380,sentinel=127.0.0.1:26380}
    ports: ["127.0.0.1:6380:6379", "127.0.0.1:7380:7379", "127.0.0.1:8380:8379", "127.0.0.1:26380:26379"]
    volumes: ["data2:/data", "secrets:/secrets"]

  node3:
    <<: *node
    depends_on: [node1]
    environment:
      <<: *environment
      TIDELOG_ID: "3"
      TIDELOG_ADVERTISE: ${TIDELOG_ADVERTISE-resp=127.0.0.1:6381,grpc=127.0.0.1:7381,http=127.0.0.1:8381,sentinel=127.0.0.1:26381}
    ports: ["127.0.0.1:6381:6379", "127.0.0.1:7381:7379", "127.0.0.1:8381:8379", "127.0.0.1:26381:26379"]
    volumes: ["data3:/data", "secrets:/secrets"]

volumes:
  data1:
  data2:
  data3:
  secrets:
