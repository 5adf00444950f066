#!/bin/sh
# Puts a redis-server in PREFIX/bin, unless one is on the PATH. It installs no system service.
set -eu
prefix=$1
if command -v redis-server >/dev/null; then exit 0; fi

for conda in micromamba mamba conda; do
    if command -v $conda >/dev/null; then
        echo "Installing redis-server from conda-forge into $prefix"
        if $conda create --quiet --yes --prefix "$prefix" --override-channels \
            --channel conda-forge 'redis-server>=7'; then exit 0; fi
    fi
done

if command -v apt-get >/dev/null; then
    echo "Installing Debian's redis-tools"
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo apt-get install -y -qq redis-tools
    # Debian's server is this same program under another name, plus a service that we do not want.
    mkdir -p "$prefix/bin"
    ln -sf /usr/bin/redis-check-rdb "$prefix/bin/redis-server"
    exit 0
fi

echo "Install Redis 7.0 or later (on macOS: brew install redis), and try again." >&2
exit 1
