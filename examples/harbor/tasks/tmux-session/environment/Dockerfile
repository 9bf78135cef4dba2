FROM e2bdev/base
ENV LANG=C.UTF-8
