#!/bin/sh
# Install a program with the system's package manager: install-package.sh NAME APT_PACKAGE DNF_PACKAGE BREW_PACKAGE
set -eu
name=$1
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
announce() { echo "$name is missing, so it is being installed: $*" >&2; }

if command -v apt-get >/dev/null; then
    announce "apt-get install $2"
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$2"
elif command -v dnf >/dev/null; then
    announce "dnf install $3"
    as_root dnf install -y "$3"
elif command -v brew >/dev/null; then
    announce "brew install $4"
    brew install "$4"
else
    echo "$name is missing, and there is no apt-get, dnf or brew to install it with" >&2
    exit 1
fi
