services:
  main:
    build: {context: ., target: web, args: {NAME: "${SHOP} $$5"}}
    volumes: ["./app.py:/srv/app.py:ro"]
    cap_drop: [CHOWN]
    mem_limit: 200m
    depends_on:
      db: {condition: service_healthy}
      cache: {condition: service_started}
    healthcheck:
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/8000"]
      interval: 5s
      timeout: 30s
      start_period: 5m
  db:
    build: {context: ., target: db}
    volumes: ["data:/var/lib/postgresql"]
  cache:
    build: {context: ., target: cache}

volumes:
  data:
