FROM scratch AS debian
ADD *.tar /

FROM debian AS db
RUN echo "host all all all trust" >>/etc/postgresql/15/main/pg_hba.conf \
    && install -d -o postgres /run/postgresql
USER postgres
HEALTHCHECK --interval=5s --timeout=30s --start-period=5m CMD ["/usr/lib/postgresql/15/bin/pg_isready"]
ENTRYPOINT ["/usr/lib/postgresql/15/bin/postgres", "-c", "config_file=/etc/postgresql/15/main/postgresql.conf"]
CMD ["-c", "listen_addresses=*", "-c", "ssl=off", "-c", "shared_buffers=32MB"]

FROM debian AS cache
CMD ["redis-server", "--protected-mode", "no"]

FROM debian AS web
ARG NAME
ENV SHOP=$NAME
WORKDIR /srv
COPY --exclude=*.tar . /context
USER nobody
CMD ["python3", "app.py"]
