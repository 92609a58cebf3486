# Three shards of three Tidelog nodes. See docs/compose.md.
#
#   docker compose -f deploy/compose.shards.yaml up --detach --wait
#   docker compose -f deploy/compose.shards.yaml exec shard1-node1 tidelog shards add 2 3

x-node: &node
  image: ${TIDELOG_IMAGE:-tidelog:local}
  pull_policy: never
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-secrets: &secrets
  # If unset, these two are generated at the first start and stored in the `secrets` volume.
  TIDELOG_PASSWORD: ${TIDELOG_PASSWORD:-}
  TIDELOG_PEER_SECRET: ${TIDELOG_PEER_SECRET:-}
  # Continuous backup is off unless TIDELOG_ARCHIVE is set.
  TIDELOG_ARCHIVE: ${TIDELOG_ARCHIVE:-}
  TIDELOG_ARCHIVE_ENDPOINT: ${TIDELOG_ARCHIVE_ENDPOINT:-}
  TIDELOG_ARCHIVE_REGION: ${TIDELOG_ARCHIVE_REGION:-}
  AWS_ACCESS_KEY_ID: ${ARCHIVE_ACCESS_KEY_ID:-}
  AWS_SECRET_ACCESS_KEY: ${ARCHIVE_SECRET_ACCESS_KEY:-}

x-shard1: &shard1
  <<: *secrets
  TIDELOG_SHARD: "1"
  TIDELOG_PEERS: 1=shard1-node1:9379,2=shard1-node2:9379,3=shard1-node3:9379

x-shard2: &shard2
  <<: *secrets
  TIDELOG_SHARD: "2"
  TIDELOG_PEERS: 1=shard2-node1:9379,2=shard2-node2:9379,3=shard2-node3:9379
  TIDELOG_JOIN: shard1-node1:9379,shard1-node2:9379,shard1-node3:9379

x-shard3: &shard3
  <<: *secrets
  TIDELOG_SHARD: "3"
  TIDELOG_PEERS: 1=shard3-node1:9379,2=shard3-node2:9379,3=shard3-node3:9379
  TIDELOG_JOIN: shard1-node1:9379,shard1-node2:9379,shard1-node3:9379

# TIDELOG_ADVERTISE is the addresses that clients are redirected to, so it must match `ports`.
services:
  shard1-node1:
    <<: *node
    build:
      context: ..
      # Each build argument is passed only if it is set in your environment.
      args: [BASE_IMAGE, PIP_INDEX_URL, PIP_EXTRA_INDEX_URL, PIP_TRUSTED_HOST]
    environment:
      <<: *shard1
      TIDELOG_ID: "1"
      TIDELOG_ADVERTISE: ${TIDELOG_ADVERTISE-resp=127.0.0.1:6379,grpc=127.0.0.1:7379,http=127.0.0.1:8379}
    ports: ["127.0.0.1:6379:6379", "127.0.0.1:7379:7379", "127.0.0.1:8379:8379"]
    volumes: ["shard1-node1:/data", "secrets:/secrets"]

  shard1-node2:
    <<: *node
    depends_on: [shard1-node1] # It builds the image.
    environment:
      <<: *shard1
      TIDELOG_ID: "2"
      TIDELOG_ADVERTISE: ${TIDELOG_ADVERTISE-resp=127.0.0.1:6380,grpc=127.0.0.1:7380,http=127.0.0.1:8380}
    ports: ["127.0.0.1:6380:6379", "127.0.0.1:7380:7379", "127.0.0.1:8380:8379"]
    volumes: ["shard1-node2:/data", "secrets:/secrets"]

  shard1-node3:
    <<: *node
    depends_on: [shard1-node1]
    environment:
      <<: *shard1
      TIDELOG_ID: "3"
      TIDELOG_ADVERTISE: ${TIDELOG_ADVERTISE-resp=127.0.0.1:6381,grpc=127.0.0.1:7381,http=127.0.0.1:8381}
    ports: ["127.0.0.1:6381:6379", "127.0.0.1:7381:7379", "127.0.0.1:8381:8379"]
    volumes: ["shard1-node3:/data", "secrets:/secrets"]

  shard2-node1:
    <<: *node
    depends_on: [shard1-node1]
    environment:
      <<: *shard2
      TIDELOG_ID: "1"
      TIDELOG_ADVERTISE: ${TIDELOG_ADVERTISE-resp=127.0.0.1:6382,grpc=127.0.0.1:7382,http=127.0.0.1:8382}
    ports: ["127.0.0.1:6382:6379", "127.0.0.1:7382:7379", "127.0.0.1:8382:8379"]
    volumes: ["shard2-node1:/data", "secrets:/secrets"]

  shard2-node2:
    <<: *node
    depends_on: [shard1-node1]
    environment:
      <<: *shard2
      TIDELOG_ID: "2"
      TIDELOG_ADVERTISE: ${TIDELOG_ADVERTISE-resp=127.0.0.1:6383,grpc=127.0.0.1:7383,http=127.0.0.1:8383}
    ports: ["127.0.0.1:6383:6379", "127.0.0.1:7383:7379", "127.0.0.1:8383:8379"]
    volumes: ["shard2-node2:/data", "secrets:/secrets"]

  shard2-node3:
    <<: *node
    depends_on: [shard1-node1]
    environment:
      <<: *shard2
      TIDELOG_ID: "3"
      TIDELOG_ADVERTISE: ${TIDELOG_ADVERTISE-resp=127.0.0.1:6384,grpc=127.0.0.1:7384,http=127.0.0.1:8384}
    ports: ["127.0.0.1:6384:6379", "127.0.0.1:7384:7379", "127.0.0.1:8384:8379"]
    volumes: ["shard2-node3:/data", "secrets:/secrets"]

  shard3-node1:
    <<: *node
    depends_on: [shard1-node1]
    environment:
      <<: *shard3
      TIDELOG_ID: "1"
      TIDELOG_ADVERTISE: ${TIDELOG_ADVERTISE-resp=127.0.0.1:6385,grpc=127.0.0.1:7385,http=127.0.0.1:8385}
    ports: ["127.0.0.1:6385:6379", "127.0.0.1:7385:7379", "127.0.0.1:8385:8379"]
    volumes: ["shard3-node1:/data", "secrets:/secrets"]

  shard3-node2:
    <<: *node
    depends_on: [shard1-node1]
    environment:
      <<: *shard3
      TIDELOG_ID: "2"
      TIDELOG_ADVERTISE: ${TIDELOG_ADVERTISE-resp=127.0.0.1:6386,grpc=127.0.0.1:7386,http=127.0.0.1:8386}
    ports: ["127.0.0.1:6386:6379", "127.0.0.1:7386:7379", "127.0.0.1:8386:8379"]
    volumes: ["shard3-node2:/data", "secrets:/secrets"]

  shard3-node3:
    <<: *node
    depends_on: [shard1-node1]
    environment:
      <<: *shard3
      TIDELOG_ID: "3"
      TIDELOG_ADVERTISE: ${TIDELOG_ADVERTISE-resp=127.0.0.1:6387,grpc=127.0.0.1:7387,http=127.0.0.1:8387}
    ports: ["127.0.0.1:6387:6379", "127.0.0.1:7387:7379", "127.0.0.1:8387:8379"]
    volumes: ["shard3-node3:/data", "secrets:/secrets"]

volumes:
  shard1-node1:
  shard1-node2:
  shard1-node3:
  shard2-node1:
  shard2-node2:
  shard2-node3:
  shard3-node1:
  shard3-node2:
  shard3-node3:
  secrets:
