//! `ortet build`. What is expected here follows Docker's reference for the Dockerfile.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use axum::Router;
use axum::response::Redirect;
use axum::routing::get;
use ortet_api::NewKey;
use serde_json::json;
use tokio::net::TcpListener;

use crate::harness::{Image, Layer, Node, Ran, Registry, gzip, in_containers, sha256};

const DOCKERFILE: &str = r#"
ARG B
FROM ${B} AS tools
ARG MARK=default
RUN mkdir -p /out/sub && cd /out && echo $MARK > one.so && ln one.so sub/same && touch two.so x \
    && chown 7:8 two.so && ln -s nowhere sub/link

FROM --platform=linux/arm64 never.invalid/pulled AS unused

FROM ${B}
ENV GREETING="hello there" PATH=/opt/bin:$PATH
COPY --from=tools /out /whole
COPY --from=0 /out/*.so /libs/
COPY --from=${B} /etc/group /etc/group.copy
COPY a b /new/
COPY tree /
COPY --chown=user:0 --chmod=0750 link /renamed
ADD packed.tar.gz a /added/
COPY --chmod=755 <<EOF /opt/bin/greet
#!/bin/sh
echo $GREETING \$1
EOF
RUN cat > /plain <<'EOF' && greet build > /greeted
$GREETING
EOF
RUN <<EOF
#!/bin/awk -f
BEGIN { print "awk" > "/interpreted" }
EOF
SHELL ["/bin/env", "VIA=env", "/bin/sh", "-c"]
USER 1234:1234
WORKDIR /srv
WORKDIR app
RUN echo $VIA $(id -u) > here
VOLUME /volume
"#;

#[tokio::test]
async fn a_multi_stage_build_gives_dockers_files_users_and_variables() {
    let node = Node::start().await;
    let registry = Registry::start_open(&node).await;
    let merged_usr = Layer::default().folder("usr/lib", 0o755).symlink("lib", "usr/lib");
    let image = registry.push(&node, &Image::busybox().layer(merged_usr), "start").await;
    let packed = Layer::default().file("inner/file", 0o600, "unpacked").tar();
    let files = [
        ("Dockerfile", DOCKERFILE.replace('\n', "\r\n").into_bytes()),
        ("a", b"A".into()),
        ("b", b"B".into()),
        ("tree/etc/profile.d/x", Vec::new()),
        ("tree/lib/y", Vec::new()),
        ("packed.tar.gz", gzip(&packed)),
    ];
    for (name, content) in files {
        let path = node.path("context").join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
    }
    symlink("/b", node.path("context/link")).unwrap();
    let argument = format!("--build-arg=B={image}");
    let build = ["build", "context", "--name=built", &argument, "--build-arg=MARK=given"];
    node.cli(&build).await.ok();

    let expected = [
        ("id -u; id -g; pwd; cat here; stat -c %u /srv", "1234 1234 /srv/app env 1234 1234"),
        ("echo $GREETING ${MARK-unset}; greet later", "hello there unset hello there later"),
        (
            "cat /whole/sub/same; stat -c %h /whole/one.so; readlink /whole/sub/link",
            "given 2 nowhere",
        ),
        ("stat -c %n:%u:%g /libs/*", "/libs/one.so:0:0 /libs/two.so:7:8"),
        ("cmp /etc/group /etc/group.copy && ls /new", "a b"),
        ("readlink /lib; ls /usr/lib/* /etc/profile.d/*", "usr/lib /etc/profile.d/x /usr/lib/y"),
        ("stat -c %F:%u:%g:%a /renamed", "regular file:1000:0:750"),
        ("find /added -type f | sort", "/added/a /added/inner/file"),
        ("cat /plain /greeted /interpreted", "$GREETING hello there build awk"),
        ("ls -d /volume", "/volume"),
    ];
    node.sandbox_from("built").await.expect(&expected).await;

    let again = node.cli(&build).await;
    assert!(again.stderr.contains("CACHED") && !again.stderr.contains("Converting"), "{again:?}");
    // The 14 steps that write, and the sizing of the disk.
    assert_eq!(again.stderr.matches("CACHED").count(), 15, "{}", again.stderr);
}

/// What is expected here follows BuildKit's source and its tests.
const LATER_FEATURES: &str = r#"
ARG B
FROM ${B} AS tools
RUN echo tool > /tool

FROM ${B} AS parent
ONBUILD COPY --from=tools /tool /tool
ONBUILD RUN <<EOF
echo inner >> /triggers
EOF

FROM parent AS child
ARG V=18
RUN echo $V > /versions
WORKDIR /v$V
ENV V=19 OLD=$V
RUN echo $V $OLD >> /versions
ARG V=17
RUN echo $V >> /versions

FROM child
COPY --chmod=+x src/app/run.sh /run.sh
COPY --chmod=u=rwX,go=rX --exclude=**/*.md src /tree
COPY --parents src/./**/*.sh README.md /parents/
COPY --parents --chown=7 --chmod=600 src/./etc/app.conf /
COPY --from=child --exclude=p* --chmod=go= /etc /etc.copy
"#;

#[tokio::test]
async fn triggers_copy_flags_and_an_arg_after_an_env_work_as_in_docker() {
    let node = Node::start().await;
    let registry = Registry::start_open(&node).await;
    let config = json!({"Env": ["V=20"], "OnBuild": ["RUN echo outer $V >> /triggers"]});
    let image = registry.push(&node, &Image::busybox().config(config), "start").await;
    for (name, content) in [
        ("Dockerfile", LATER_FEATURES),
        ("src/app/run.sh", ""),
        ("src/app/a.md", ""),
        ("src/etc/app.conf", ""),
        ("README.md", ""),
    ] {
        let path = node.path("context").join(name);
        fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| fs::write(&path, content))
            .unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    }
    node.cli(&["build", "context", "--name=built", &format!("--build-arg=B={image}")]).await.ok();

    let expected = [
        ("cat /triggers /tool", "outer 20 inner tool"),
        ("cat /versions; pwd; echo $V", "18 19 18 17 /v18 19"),
        ("stat -c %a /run.sh /tree/app /tree/app/*", "711 755 644"),
        ("stat -c %a:%u /etc /etc/app.conf", "755:0 600:7"),
        ("find /parents -type f | sort", "/parents/README.md /parents/app/run.sh"),
        ("stat -c %a /etc.copy/group; ls /etc.copy/passwd 2>/dev/null || echo none", "600 none"),
    ];
    node.sandbox_from("built").await.expect(&expected).await;
}

/// What is expected here follows Docker's reference for `RUN --mount` and `ADD`.
const MOUNTS: &str = r#"
ARG B
FROM ${B} AS tools
RUN mkdir -p /out/a/b && echo tool > /out/a/b/tool && touch /out/a/other
RUN --mount=type=cache,target=/var/cache/pkg echo index > /var/cache/pkg/index

FROM tools AS cached
RUN --mount=type=cache,target=/var/cache/pkg,sharing=locked cp /var/cache/pkg/index /index
WORKDIR /work
RUN --mount=target=src --mount=source=a,target=/one/a,rw \
    ! touch src/new && cat src/a /one/a > bound && echo changed > /one/a
RUN --mount=from=tools,source=/out/a,target=/mnt --mount=type=tmpfs,target=/scratch \
    cp /mnt/b/tool . && touch /scratch/gone
RUN --mount=type=secret,id=token --mount=type=secret,id=token,env=TOKEN --mount=type=secret,id=absent \
    echo $(stat -c %a /run/secrets/*) $(cat /run/secrets/token | md5sum) $(printf %s $TOKEN | md5sum) > seen
COPY --from=tools --parents /out/./a/*/tool /parents/
ARG URL
ADD --checksum=sha256:DIGEST $URL/moved/packed.tar.gz /fetched/
USER user
RUN --mount=type=cache,target=/home/cache,uid=1000 touch /home/cache/mine
"#;

#[tokio::test]
async fn mounts_leave_nothing_behind_and_a_url_is_fetched_as_a_file() {
    let node = Node::start().await;
    let registry = Registry::start_open(&node).await;
    let image = registry.push(&node, &Image::busybox(), "start").await;
    let packed = gzip(&Layer::default().file("inner", 0o644, "").tar());
    let digest = sha256(&packed);
    let files = Router::new()
        .route("/moved/packed.tar.gz", get(Redirect::temporary("/file")))
        .route("/file", get(packed));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("--build-arg=URL=http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, files).into_future());
    fs::create_dir(node.path("context")).unwrap();
    let dockerfile = MOUNTS.replace("DIGEST", digest.trim_start_matches("sha256:"));
    for (name, content) in [
        ("context/Dockerfile", &*dockerfile),
        ("context/a", "A\n"),
        ("context/hidden", "only-bound"),
        ("token", "abc"),
    ] {
        fs::write(node.path(name), content).unwrap();
    }
    let base = format!("--build-arg=B={image}");
    let build = ["build", "context", "--name=built", &base, &url, "--secret=id=token,src=token"];
    node.cli(&build).await.ok();

    // From RFC 1321.
    let seen = "400 900150983cd24fb0d6963f7d28e17f72 - 900150983cd24fb0d6963f7d28e17f72 -";
    let left =
        "ls -d /.ortet* /var/cache/pkg /one /scratch /run/secrets /home/cache src 2>/dev/null";
    let expected = [
        ("cat /index bound tool", "index A A tool"),
        ("cat seen", seen),
        (&format!("{left}; echo ${{TOKEN-unset}}"), "unset"),
        ("find /parents -type f", "/parents/a/b/tool"),
        ("stat -c %n:%a /fetched/*", "/fetched/packed.tar.gz:600"),
    ];
    let guest = node.sandbox_from("built").await;
    guest.expect(&expected).await;
    if !in_containers() {
        let on_device =
            "head -c 300m /dev/vda | tr -d '\\0' | grep -ao -e only-[b]ound -e BusyBox | sort -u";
        assert_eq!(
            node.cli(&["exec", "--user=0", guest.id(), "sh", "-c", on_device]).await.ok(),
            "BusyBox"
        );
    }

    fs::write(node.path("context/Dockerfile"), MOUNTS.replace("DIGEST", &"0".repeat(64))).unwrap();
    node.cli(&build).await.failed_with(digest.trim_start_matches("sha256:"));
}

#[tokio::test]
async fn a_teams_build_cannot_have_the_node_fetch_from_its_own_network() {
    let node = Node::with_config("network.egress = true").await;
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    fs::create_dir(node.path("context")).unwrap();
    let dockerfile =
        format!("FROM scratch\nADD http://{}/secret /", listener.local_addr().unwrap());
    fs::write(node.path("context/Dockerfile"), dockerfile).unwrap();
    let key = node
        .client()
        .create_key(&NewKey { team: "other".into(), ..Default::default() })
        .await
        .unwrap()
        .key;
    let mut build = node.command(&["build", "context", "--name=built"]);
    Ran::from(build.env("ORTET_API_KEY", key.unwrap())).await.failed_with("a private address");
    assert!(listener.accept().is_err());
}
