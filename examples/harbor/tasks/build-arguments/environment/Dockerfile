ARG BASE=e2bdev/base
FROM ${BASE}
ARG VERSION=1.2
ENV GREETING="hello, world" RELEASE=v${VERSION}
ENV REPORT=/reports/${RELEASE}.txt
RUN mkdir /reports
