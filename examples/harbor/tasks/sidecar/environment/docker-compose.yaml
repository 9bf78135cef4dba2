services:
  main:
    init: true
    depends_on:
      shop:
        condition: service_healthy
  shop:
    image: e2bdev/base
    working_dir: /srv
    environment:
      - PRICE
    command: sh -c 'echo "$$PRICE" > order && exec python3 -m http.server 2> /var/log/shop.log'
    healthcheck:
      test: [CMD, bash, -c, "true < /dev/tcp/127.0.0.1/8000"]
      interval: 3s
      retries: 40
