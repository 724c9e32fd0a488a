# shellcheck shell=bash
# What the scripts share. They source it from the repository's root.

LOGITGUARD_TOOLS=$(realpath -m "${LOGITGUARD_TOOLS:-target/tools}")
export LOGITGUARD_TOOLS

# install_wheel NAME VERSION [NAME VERSION]...: installs Python packages into one folder, so that they
# agree on what they depend on, if it is missing. Prints the folder.
install_wheel() {
    local prefix partial pins
    prefix=$LOGITGUARD_TOOLS/$(IFS=- && echo "$*")
    mapfile -t pins < <(printf '%s==%s\n' "$@")
    if [[ ! -d $prefix ]]; then
        mkdir -p "$LOGITGUARD_TOOLS"
        # Renamed only when whole, so that an interrupted download is not taken for the tool.
        partial=$(mktemp -d "$prefix.XXXXXX")
        PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --disable-pip-version-check \
            --no-warn-conflicts --no-compile --only-binary :all: --target "$partial" "${pins[@]}" >&2 || return
        mv -T "$partial" "$prefix" || return
    fi
    echo "$prefix"
}

# run_wheel NAME VERSION PROGRAM ARGUMENTS...: runs a program of a pinned Python package.
run_wheel() {
    local prefix
    prefix=$(install_wheel "$1" "$2") || return
    PYTHONPATH=$prefix${PYTHONPATH:+:$PYTHONPATH} "$prefix/bin/$3" "${@:4}"
}

# install_sdks: installs what tests/sdk imports, and prints its folder.
install_sdks() {
    install_wheel openai 3.76.1 anthropic 2.25.0 pytest 9.2.0
}

# list_files PATTERN...: the matching files that git does not ignore, committed or not.
list_files() {
    git ls-files --cached --others --exclude-standard -- "$@"
}

# find_logitguard: prints LOGITGUARD_BIN, or else builds the binary and prints its path.
find_logitguard() {
    if [[ -z ${LOGITGUARD_BIN:-} ]]; then
        cargo build --locked --features cli >&2 || return
    fi
    realpath -e "${LOGITGUARD_BIN:-${CARGO_TARGET_DIR:-target}/debug/logitguard}"
}
