services:
  default:
    image: e2bdev/base
    command: tail -f /dev/null
    init: true
    mem_limit: 256m
    networks: [inside]
    depends_on:
      vault:
        condition: service_healthy
  vault:
    image: e2bdev/base
    working_dir: /srv
    environment:
      WORD: ${SAMPLE_METADATA_WORD}
    command: sh -c 'echo "$$WORD" > word && exec python3 -m http.server 2> /var/log/vault.log'
    mem_limit: 256m
    networks: [inside]
    healthcheck:
      test: [CMD, bash, -c, "true < /dev/tcp/127.0.0.1/8000"]
      interval: 3s
      retries: 40

networks:
  inside:
    internal: true
