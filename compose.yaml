# A whole fleet on one machine. `make up` makes the passwords (.env and .logins/) and starts it.
name: steelyard

x-steelyard: &steelyard
  build: .
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-checked: &checked
  interval: 5s
  timeout: 5s
  start_period: 60s

services:
  rabbitmq:
    image: rabbitmq:4.2-management
    hostname: rabbitmq # The node finds its data by this name.
    restart: unless-stopped
    ports:
      - 127.0.0.1:${AMQP_PORT:-5672}:5672
      - 127.0.0.1:${MANAGEMENT_PORT:-15672}:15672
    volumes:
      - rabbitmq:/var/lib/rabbitmq
      - ./ops/rabbitmq/rabbitmq.conf:/etc/rabbitmq/conf.d/20-steelyard.conf:ro
      - ${LOGINS:?run make up}/definitions.json:/etc/rabbitmq/definitions.json:ro
    healthcheck:
      <<: *checked
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/5672"]

  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, /etc/redis/redis.conf, --aclfile, /etc/redis/users.acl]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run make up}
    ports:
      - 127.0.0.1:${REDIS_PORT:-6379}:6379
    volumes:
      - redis:/data
      - ./ops/redis/redis.conf:/etc/redis/redis.conf:ro
      - ${LOGINS:?run make up}/users.acl:/etc/redis/users.acl:ro
    healthcheck:
      <<: *checked
      test: [CMD-SHELL, "redis-cli --user steelyard ping | grep -q PONG"]

  worker:
    <<: *steelyard
    command: [worker, --metrics-port, "9464"]
    environment:
      STEELYARD_AMQP_URL: amqp://steelyard-worker-compose:${WORKER_PASSWORD:?run make up}@rabbitmq/steelyard
      STEELYARD_REDIS_URL: redis://steelyard:${REDIS_PASSWORD:?run make up}@redis
    depends_on:
      rabbitmq: {condition: service_healthy}
      redis: {condition: service_healthy}
    healthcheck:
      <<: *checked
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"]

  agents:
    <<: *steelyard
    command: [agent, --simulate, "${SIMULATED_HOSTS:-50}"]
    environment:
      # An operator's credentials: it reports many hosts, and first checks that the fleet has no real one.
      STEELYARD_AMQP_URL: amqp://steelyard-operator-compose:${OPERATOR_PASSWORD:?run make up}@rabbitmq/steelyard
    depends_on:
      worker: {condition: service_healthy}
    healthcheck:
      <<: *checked
      test: [CMD-SHELL, "steelyard call get_status | grep -Eq '\"up\": ?[1-9]'"]

volumes:
  rabbitmq:
  redis:
