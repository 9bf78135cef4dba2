FROM e2bdev/base
COPY test.sh /tests/
