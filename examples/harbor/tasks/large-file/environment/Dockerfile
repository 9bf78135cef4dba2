FROM e2bdev/base
RUN mkdir /data
