#!/usr/bin/env bash
# Sets up .venv and runs the tests on two workers. Arguments go to pytest.
#   --quick    only what needs no training job
#   --floors   (first) in .venv-floors, on the oldest Python and packages that are supported
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$ROOT"

# Hosts that cannot share the environment get a folder each, which their tests put on the path.
side_install() {
    local folder=$VENV/$1 requirements=$2
    if [[ $requirements != "$(cat "$folder/.installed" 2>/dev/null)" ]]; then
        rm -rf "$folder"
        pip_install --no-deps --target "$folder" --requirement <(echo "$requirements")
        echo "$requirements" >"$folder/.installed"
    fi
}

if [[ ${1:-} == --floors ]]; then
    shift
    use_floor_environment
else
    use_environment dev
fi
if [[ $(python_version python) != 3.1[01] ]]; then # Bridge and the newer cores need 3.12
    for release in "$OLDEST_CORE" 0.18.2 0.19.2 0.20.1; do
        side_install "cores/$release" "megatron-core==$release"
    done
    side_install bridge "$(cat tests/hosts/bridge/requirements.txt)"
    export MEGATRON_DHP_CORES=$VENV/cores MEGATRON_DHP_OLD_CORE=$VENV/cores/$OLDEST_CORE
    export MEGATRON_DHP_BRIDGE_SITE=$VENV/bridge
fi
if [[ $(python_version python) == 3.12 ]]; then # the only one that both verl and its Bridge take
    side_install verl "$(cat tests/hosts/verl/requirements.txt)"
    export MEGATRON_DHP_VERL_SITE=$VENV/verl
fi

exec python -m pytest --numprocesses 2 --dist loadfile "$@"
