#!/bin/sh
# Usage: install-programs.sh PREFIX NAME...
#
# Installs the named programs that are missing: from conda-forge into PREFIX where that has them,
# and else from Debian. It starts no system service.
set -eu
prefix=$1
shift

has() { command -v "$1" >/dev/null; }

from_conda() {
    verb=$([ -d "$prefix/conda-meta" ] && echo install || echo create)
    for conda in micromamba mamba conda; do
        has $conda || continue
        echo "Installing $* from conda-forge into $prefix"
        $conda "$verb" --quiet --yes --prefix "$prefix" --override-channels \
            --channel conda-forge "$@" && return
    done
    return 1
}

from_debian() {
    has apt-get || return 1
    echo "Installing Debian's $*"
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq &&
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

# Debian's server is its redis-check-rdb under another name, plus a service that we do not want.
redis_from_debian() {
    from_debian redis-tools && mkdir -p "$prefix/bin" &&
        ln -sf /usr/bin/redis-check-rdb "$prefix/bin/redis-server"
}

# With Debian's copies of its libraries, the Go example builds where no module proxy is in reach.
has_go_libraries() {
    [ -d /usr/share/gocode/src/github.com/gomodule/redigo ] &&
        [ -d /usr/share/gocode/src/github.com/vmihailenco/msgpack/v5 ]
}

provide() {
    case $1 in
    redis)
        has redis-server || from_conda 'redis-server>=7' || redis_from_debian ;;
    valkey)
        # The tests start whichever redis-server comes first on the PATH.
        { has valkey-server || from_conda valkey-server; } && mkdir -p "$prefix/bin" &&
            ln -sf "$(command -v valkey-server)" "$prefix/bin/redis-server" ;;
    minio)
        has minio || from_conda minio-server ;;
    python3.10)
        python3.10 --version >/dev/null 2>&1 || from_conda python=3.10 ;;
    node)
        { has node && has npm; } || from_conda 'nodejs>=20' || from_debian nodejs npm ;;
    go)
        { has go && has_go_libraries; } ||
            from_debian golang-go golang-github-gomodule-redigo-dev \
                golang-github-vmihailenco-msgpack.v5-dev ||
            has go || from_conda go-nocgo ;;
    chromium)
        { has chromium && has chromedriver; } || from_debian chromium chromium-driver ;;
    helm)
        has helm || from_conda kubernetes-helm ;;
    kube-apiserver)
        { has kube-apiserver && has etcd; } || from_conda kubernetes-server etcd ;;
    docker-compose)
        has docker-compose || from_conda docker-compose || from_debian docker-compose ;;
    *)
        return 1 ;;
    esac
}

for name in "$@"; do
    provide "$name" && continue
    if [ "$name" = redis ]; then
        echo "Install Redis 7.0 or later (on macOS: brew install redis), and try again." >&2
        exit 1
    fi
    echo "Could not install $name. The tests that need it will fail until you do." >&2
done
