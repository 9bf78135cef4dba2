FROM e2bdev/base
COPY . /source
WORKDIR /app
