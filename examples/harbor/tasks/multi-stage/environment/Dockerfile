FROM e2bdev/base AS generator
RUN seq 100 > /numbers && touch /scaffolding

FROM e2bdev/base
WORKDIR /app
COPY --from=generator /numbers .
