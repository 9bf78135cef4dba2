# Starts the project, and waits until it is healthy. Docker must be running.
# With the argument `check`, it only waits.
set -eu
cd /var/lib/ortet

compose() {
    sh compose.sh "$@"
}

load_images() {
    docker load --quiet --input images.tar >/dev/null
    names=$(ls images | sed 's,^,ortet/image:,')
    for layer in $(docker image inspect --format '{{.GraphDriver.Data.UpperDir}}' $names); do
        # The stand-in's one file is named after its image.
        number=$(ls "$layer")
        rm -r "$layer"
        ln -s "$PWD/images/$number" "$layer"
    done
}

# Compose's own --wait would fail for a service that has done its work and ended.
wait_until_healthy() {
    while compose ps --all --format '{{.Service}} {{.State}} {{.ExitCode}} {{.Health}}' >states; do
        if grep -Eq ' (exited [1-9]|dead |running [0-9]+ unhealthy)' states; then
            return 1
        fi
        grep -Evq ' (exited 0 .*|running [0-9]+ (healthy)?)$' states || return 0
        sleep 0.5
    done
    return 1
}

start() {
    if [ ! -e lasting ]; then
        compose up --detach --no-build
    elif [ -s lasting ]; then
        # At a later boot, a service that seeds a database must not do that again.
        compose up --detach --no-build --no-recreate --no-deps $(cat lasting)
    fi
}

[ $# -gt 0 ] || [ -e lasting ] || load_images
if ! { [ $# -gt 0 ] || start; } || ! wait_until_healthy; then
    compose logs --tail=20 | sed 's/\x1b\[2K//g'
    compose ps --all --format '{{.Service}}: {{.Status}}'
    exit 1
fi
if [ $# -gt 0 ] && [ ! -e lasting ]; then
    sed -n 's/ running .*//p' states >lasting
fi
