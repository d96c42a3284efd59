# Sourced by the other scripts. It makes virtual environments, and installs the package in them.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$ROOT/.venv
PYTHON_VERSIONS="3.12 3.13 3.14 3.11 3.10" # in order of preference: most wheels exist for 3.12
CONSTRAINTS=/dev/null
OLDEST_CORE=0.17.1

python_version() {
    "$1" -c 'import sys, venv; print(*sys.version_info[:2], sep=".")' 2>/dev/null
}

is_wanted() {
    local version
    version=$(python_version "$1") && [[ " $PYTHON_VERSIONS " == *" $version "* ]]
}

# Prints a Python of $PYTHON_VERSIONS: $PYTHON, one on PATH or in pyenv, or else one that uv or conda installs.
find_python() {
    local version candidate tool pyenv_root=${PYENV_ROOT:-$(pyenv root 2>/dev/null || echo "$HOME/.pyenv")}
    local candidates=(${PYTHON:+"$PYTHON"}) preferred=${PYTHON_VERSIONS%% *}
    for version in $PYTHON_VERSIONS; do
        candidates+=("python$version" "$pyenv_root/versions/$version".*/bin/python)
    done
    for candidate in "${candidates[@]}" python3 python; do
        if is_wanted "$candidate"; then
            "$candidate" -c 'import sys; print(sys.executable)'
            return
        fi
    done
    if command -v uv >/dev/null; then
        uv python install "$preferred" >&2 && uv python find --system "$preferred" && return
    fi
    if tool=$(command -v micromamba || command -v conda); then
        "$tool" create --yes --quiet --prefix "$VENV-python" --channel conda-forge "python=$preferred" >&2 &&
            echo "$VENV-python/bin/python" && return
    fi
    echo "No Python ${PYTHON_VERSIONS// / or } is on PATH or in pyenv, and neither uv nor conda could install one." \
        "Install one, or name it in PYTHON." >&2
    return 1
}

# Python compiles what it imports, which is a small part of these packages.
pip_install() {
    "$VENV/bin/python" -m pip install --quiet --no-compile "$@" >&2
}

# Makes $VENV if need be, installs the package with the extras $1, and puts it on PATH.
use_environment() {
    local python stamp=$VENV/.installed-${1//,/-}
    if ! is_wanted "$VENV/bin/python"; then
        python=$(find_python)
        echo "making $VENV with $python" >&2
        "$python" -m venv --clear "$VENV"
    fi
    "$VENV/bin/python" -m pip --version >/dev/null 2>&1 || "$VENV/bin/python" -m ensurepip >&2 # uv leaves pip out
    if ! cat "$ROOT/pyproject.toml" "$CONSTRAINTS" | cmp -s - "$stamp"; then
        echo "installing megatron-dhp[$1] in $VENV; the first time this takes a few minutes" >&2
        (cd "$ROOT" && pip_install --editable ".[$1]" --constraint "$CONSTRAINTS")
        if [[ $(python_version "$VENV/bin/python") == 3.1[01] ]]; then # the release asks for 3.12, but runs on these
            pip_install --no-deps --ignore-requires-python "megatron-core==$OLDEST_CORE"
        fi
        cat "$ROOT/pyproject.toml" "$CONSTRAINTS" >"$stamp"
    fi
    export PATH=$VENV/bin:$PATH
    unset PYTHONDONTWRITEBYTECODE # else every process would compile torch and Megatron again
}

# A second environment, with the oldest versions that are supported.
use_floor_environment() {
    VENV=$ROOT/.venv-floors PYTHON_VERSIONS="3.10 3.11" CONSTRAINTS=$ROOT/tests/floors/constraints.txt
    use_environment test
}
