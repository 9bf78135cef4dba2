FROM e2bdev/base
COPY --chmod=755 start.sh /
WORKDIR /app
HEALTHCHECK --interval=1s CMD curl --silent --fail localhost:8080/greeting
ENTRYPOINT ["/start.sh"]
# Harbor replaces this by a command that keeps the container alive.
CMD ["false"]
