FROM e2bdev/base
RUN useradd --create-home --uid 4321 analyst
COPY --chown=analyst:analyst notes.txt /home/analyst/work/
USER analyst
WORKDIR /home/analyst/work
