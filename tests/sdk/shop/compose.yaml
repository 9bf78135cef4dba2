services:
  main:
    build: {context: ., target: web, args: {NAME: "${SHOP} $$5"}}
    volumes: ["./app.py:/srv/app.py:ro"]
    group_add: ["999"]
    environment: [SHOP_NAME=$SHOP]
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
    image: shop-cache
    volumes: ["seeds:/seeds"]
  seed:
    build: {context: ., dockerfile_inline: "FROM shop-cache"}
    command: sh -c "echo seeded >>/seeds/runs"
    volumes: ["seeds:/seeds"]
    depends_on: [cache]

volumes:
  seeds:
  data:
