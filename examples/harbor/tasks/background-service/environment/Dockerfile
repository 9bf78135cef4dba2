FROM e2bdev/base
RUN mkdir -p /srv/site && echo "up and running" > /srv/site/status
