# Installs programs for the tests outside the checkout, once. Source it from bash.

cache=${RANKSTORE_TEST_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rankstore}

fail() {
  echo "error: $*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }

# once NAME INSTALLER ARGUMENT...
# Runs `INSTALLER $cache/NAME ARGUMENT...`, unless that very call has finished before.
once() {
  local folder=$cache/$1 installer=$2
  shift 2
  [[ $(cat "$folder/.installed" 2>/dev/null) == "$installer $*" ]] && return
  echo "installing $* in $folder" >&2
  rm -rf "$folder"
  mkdir -p "$cache"
  "$installer" "$folder" "$@" >&2
  echo "$installer $*" >"$folder/.installed"
}

from_conda() {
  micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}

from_pypi() {
  local folder=$1 python
  shift
  # PyTorch 2.3 has no wheel for a later Python, and current versions none for an earlier one.
  local is_suitable='import ensurepip, sys; sys.exit(not (3, 10) <= sys.version_info < (3, 13))'
  for python in python3 python3.12 python3.11 python3.10; do
    if "$python" -c "$is_suitable" 2>/dev/null; then
      "$python" -m venv "$folder"
      "$folder/bin/python" -m pip install --quiet "$@"
      return
    fi
  done
  fail "this needs micromamba, or Python 3.10 to 3.12 with its venv module"
}

install_pytorch() {
  if [[ -z ${RANKSTORE_TEST_PYTHON:-} ]]; then
    if has micromamba; then
      once pytorch from_conda python=3.11 'pytorch-cpu>=2.13' numpy
    else
      once pytorch from_pypi 'torch>=2.13' numpy
    fi
    export RANKSTORE_TEST_PYTHON=$cache/pytorch/bin/python
  fi
  if [[ -z ${RANKSTORE_TEST_OLD_PYTHON:-} ]]; then
    if has micromamba; then
      once pytorch-2.3 from_conda python=3.11 pytorch-cpu=2.3 'numpy<2'
    else
      once pytorch-2.3 from_pypi 'torch==2.3.*' 'numpy<2'
    fi
    export RANKSTORE_TEST_OLD_PYTHON=$cache/pytorch-2.3/bin/python
  fi
}

install_ruff() {
  if has micromamba; then once ruff from_conda ruff; else once ruff from_pypi ruff; fi
  ruff=$cache/ruff/bin/ruff
}
