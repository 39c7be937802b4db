# shellcheck shell=sh
# Installs programs into .tools/, with no root. Sourced from the repository's root.
tools=$PWD/.tools

missing() {
    echo "$0: $*" >&2
    exit 1
}

from_conda_forge() {
    prefix=$1 && shift
    command -v micromamba >/dev/null ||
        missing "micromamba is not on PATH; it installs $*. See https://mamba.readthedocs.io"
    echo "Installing $* from conda-forge."
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" \
        --override-channels --channel conda-forge "$@"
}

# Unpacks the packages, and the libraries that this system lacks. Installing them would start
# their services.
from_debian() {
    prefix=$1 && shift
    command -v apt-get >/dev/null ||
        missing "apt-get is not on PATH; $* come from Debian's or Ubuntu's packages"
    echo "Unpacking $* from the system's package archive."
    rm -rf "$prefix"
    mkdir -p "$prefix/lists/partial" "$prefix/debs"
    apt="-qq -o Dir::State::Lists=$prefix/lists -o Dir::Cache=$prefix"
    apt="$apt -o APT::Sandbox::User=$(id -un)"
    # shellcheck disable=SC2046,SC2086
    (
        cd "$prefix/debs" || exit
        apt-get $apt update || echo "Some package lists could not be fetched; going on." >&2
        # Newer releases ship promtool apart from Prometheus.
        if apt-cache $apt show promtool 2>/dev/null | grep -q '^Filename:'; then
            set -- "$@" promtool
        fi
        apt-get $apt download "$@" $(apt-get $apt --simulate --no-install-recommends install "$@" |
            awk '/^Inst lib/ && !/^Inst libjs/ { print $2 }') || missing "could not download $*"
        for deb in *.deb; do dpkg --extract "$deb" ..; done
    )
    rm -rf "$prefix/debs" "$prefix/lists" "$prefix"/*.bin
}

from_pypi() {
    prefix=$1 && shift
    echo "Installing $* from PyPI."
    "${VENV:-.venv}/bin/python" -m venv --clear "$prefix"
    "$prefix/bin/pip" install --quiet "$@"
}

# once FOLDER INSTALLER ARGUMENT...: fills .tools/FOLDER, unless the same call has already done so.
once() (
    folder=$tools/$1 installer=$2 && shift 2
    mkdir -p "$tools"
    exec 9>"$folder.lock" # two runs must not install at once
    flock 9
    [ "$(cat "$folder.done" 2>/dev/null)" = "$*" ] && return
    rm -f "$folder.done"
    "$installer" "$folder" "$@"
    echo "$*" >"$folder.done"
)
