FROM jrei/systemd-debian:12
COPY greeter.service /etc/systemd/system/
RUN systemctl enable greeter
ENTRYPOINT ["/lib/systemd/systemd"]
