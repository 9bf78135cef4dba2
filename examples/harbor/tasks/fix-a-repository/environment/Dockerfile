FROM e2bdev/base
WORKDIR /repo
RUN cat > stats.py <<EOF
def mean(values):
    return sum(values) // len(values)
EOF
RUN git config --global user.name Example \
    && git config --global user.email example@example.invalid \
    && git init --quiet && git add . && git commit --quiet --message "Add mean"
