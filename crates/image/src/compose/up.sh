# Starts the project, and waits until it is healthy. Docker must be running.
set -eu
cd /var/lib/ortet
if [ ! -e loaded ]; then
    docker load --quiet --input images.tar >/dev/null
    layers=$(docker image inspect --format '{{.GraphDriver.Data.UpperDir}}' $(ls images | sed 's,^,ortet/image:,'))
    for layer in $layers; do
        # The stand-in's one file is named after its image.
        number=$(ls "$layer")
        rm -r "$layer"
        ln -s "$PWD/images/$number" "$layer"
    done
    touch loaded
fi
if ! sh compose.sh up --detach --wait --no-build; then
    sh compose.sh logs --tail=20 | sed 's/\x1b\[2K//g'
    sh compose.sh ps --all --format '{{.Service}}: {{.Status}}'
    exit 1
fi
