name: roamcast

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      CLUSTER_ID: rPTXyboSSxyCHPUdKWHdzA
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: HOST://:9092,INSIDE://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INSIDE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # With one copy of each record, that copy has to be on disk before it is acknowledged.
      KAFKA_LOG_FLUSH_INTERVAL_MESSAGES: 1
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 15s
      timeout: 15s
      start_period: 60s

  redis:
    image: redis:7.4
    restart: unless-stopped
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --auto-aof-rewrite-min-size
      - 1gb
      - --maxmemory-policy
      - noeviction
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s

  worker: &worker
    build: .
    restart: unless-stopped
    stop_grace_period: 30s
    environment:
      ROAMCAST_KAFKA: kafka:19092
      ROAMCAST_STATE: redis://redis:6379
      ROAMCAST_HOST: 0.0.0.0
      ROAMCAST_TOKEN_FILE: /home/roamcast/secrets/tokens
    ports: ["127.0.0.1:6066:6066"]
    volumes: ["secrets:/home/roamcast/secrets"]
    depends_on:
      kafka: { condition: service_healthy }
      redis: { condition: service_healthy }
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:6066/healthz')"]
      interval: 15s
      start_period: 90s

  # Any worker answers for any user, so one port is enough. Scale this one.
  more-workers:
    <<: *worker
    ports: []

  hgarn: &hgarn
    <<: *worker
    profiles: [hgarn]
    build: { context: ., args: { EXTRAS: "[hgarn]" } }
    command: [hgarn, worker, /model]
    ports: []
    volumes: ["${ROAMCAST_HGARN_DIR:-./hgarn-model}:/model:ro", "secrets:/home/roamcast/secrets"]

  hgarn-gpu:
    <<: *hgarn
    profiles: [gpu]
    command: [hgarn, worker, /model, --gpu]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

volumes:
  kafka:
  redis:
  secrets:
