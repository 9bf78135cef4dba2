FROM e2bdev/base
WORKDIR /app
