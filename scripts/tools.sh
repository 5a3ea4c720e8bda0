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

# Unpacks packages without root, and without starting the services that installing them would.
from_debian() {
  local folder=$1 package program
  shift
  has apt-get || fail "this needs micromamba or apt-get, or the variables in docs/architecture.md"
  mkdir -p "$folder"/{bin,lists/partial,cache}
  local apt=(apt-get -qq -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder/cache")
  "${apt[@]}" update
  (cd "$folder" && "${apt[@]}" download "$@")
  for package in "$folder"/*.deb; do dpkg-deb --extract "$package" "$folder/root"; done
  for program in "$folder"/root/usr/bin/*; do
    printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' \
      "$folder/root/usr/lib/$(uname -m)-linux-gnu" "$program" >"$folder/bin/${program##*/}"
    chmod +x "$folder/bin/${program##*/}"
  done
}

install_services() {
  if [[ -z ${RANKSTORE_TEST_REDIS:-} ]]; then
    if has micromamba; then
      once redis from_conda redis-server
    else
      once redis from_debian redis-server redis-tools libatomic1 libjemalloc2 liblzf1
    fi
    export RANKSTORE_TEST_REDIS=$cache/redis/bin/redis-server
  fi
  if [[ -z ${RANKSTORE_TEST_ETCD:-} ]]; then
    if has micromamba; then
      once etcd from_conda etcd
    else
      once etcd from_debian etcd-server etcd-client
    fi
    export RANKSTORE_TEST_ETCD=$cache/etcd/bin/etcd
  fi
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

# conda-forge has no build this new.
install_newest_pytorch() {
  if [[ -z ${RANKSTORE_TEST_TLS_PYTHON:-} ]]; then
    once pytorch-2.16 from_pypi 'torch>=2.16' numpy
    export RANKSTORE_TEST_TLS_PYTHON=$cache/pytorch-2.16/bin/python
  fi
}

# An environment for building and testing the wheel, which sees PyTorch where that is installed.
beside_pytorch() {
  local folder=$1 python=$2 where='import sysconfig; print(sysconfig.get_path("purelib"))'
  shift 2
  "$python" -m venv "$folder"
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
  "$python" -c "$where" >"$("$folder/bin/python" -c "$where")/pytorch.pth"
}

install_python_tools() {
  install_pytorch
  once python-tools beside_pytorch "$RANKSTORE_TEST_PYTHON" maturin mypy pytest
  export RANKSTORE_TEST_TOOLS=$cache/python-tools
}

# Builds the wheel in a cargo profile, and puts it on the paths until the script ends. It gets a folder
# of its own, so that two checkouts can do so at once.
install_wheel() {
  install_python_tools
  local python=$RANKSTORE_TEST_TOOLS/bin/python
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  "$RANKSTORE_TEST_TOOLS/bin/maturin" build --quiet --locked --profile "$1" --strip \
    --manifest-path python/Cargo.toml --interpreter "$python" --out "$scratch"
  "$python" -m pip install --quiet --disable-pip-version-check --target "$scratch/site" "$scratch"/*.whl
  export PYTHONPATH=$scratch/site PATH=$scratch/site/bin:$PATH
}

install_ruff() {
  if has micromamba; then once ruff from_conda ruff; else once ruff from_pypi ruff; fi
  ruff=$cache/ruff/bin/ruff
}
