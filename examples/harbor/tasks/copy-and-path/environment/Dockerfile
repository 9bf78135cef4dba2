FROM e2bdev/base
COPY tools/ /opt/tools/
ENV PATH=/opt/tools/bin:$PATH
WORKDIR /app
