#!/bin/sh
echo "$GREETING" > /srv/greeting
python3 -m http.server 8080 --directory /srv > /var/log/server.log 2>&1 &
exec "$@"
