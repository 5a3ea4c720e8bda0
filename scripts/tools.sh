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

# private_apt FOLDER ARGUMENT...: apt-get with lists of its own, so that it needs no root.
private_apt() {
  local folder=$1 own_sources=()
  shift
  mkdir -p "$folder"/{lists/partial,cache}
  if [[ -f $folder/sources.list ]]; then
    own_sources=(-o "Dir::Etc::SourceList=$folder/sources.list" -o Dir::Etc::SourceParts=-)
  fi
  apt-get -qq -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder/cache" -o Dir::State::status=/dev/null \
    "${own_sources[@]}" "$@"
}

# Unpacks packages without starting the services that installing them would.
from_debian() {
  local folder=$1 package program libraries
  shift
  has apt-get || fail "this needs micromamba or apt-get, or the variables in docs/testing.md"
  private_apt "$folder" update
  (cd "$folder" && private_apt "$folder" download "$@")
  for package in "$folder"/*.deb; do dpkg-deb --extract "$package" "$folder/root"; done
  libraries=$folder/root/usr/lib/$(uname -m)-linux-gnu
  mkdir -p "$folder/bin"
  for program in "$folder"/root/usr/bin/*; do
    printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$libraries" "$program" >"$folder/bin/${program##*/}"
    chmod +x "$folder/bin/${program##*/}"
  done
}

# from_debian_suite FOLDER SUITE PACKAGE...: from another release of Debian, on this machine's mirror.
from_debian_suite() {
  local folder=$1 suite=$2 mirror
  shift 2
  private_apt "$folder" update
  mirror=$(private_apt "$folder" indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  [[ -n $mirror ]] || fail "apt has no Debian mirror; see the variables in docs/testing.md"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$folder/sources.list"
  from_debian "$folder" "$@"
}

is_debian() { grep -qsx ID=debian /etc/os-release; }

# The second version of each service. Where there is no source for one, its variable is left empty,
# and its tests show as ignored, with the reason.
install_other_versions() {
  if [[ ! -v RANKSTORE_TEST_REDIS_6 ]]; then
    export RANKSTORE_TEST_REDIS_6=$cache/redis-6/bin/redis-server
    if has micromamba; then
      once redis-6 from_conda redis-server=6
    elif is_debian; then
      once redis-6 from_debian_suite bullseye redis-server redis-tools \
        libatomic1 libjemalloc2 liblzf1 liblua5.1-0 libssl1.1 lua-bitop lua-cjson
    else
      RANKSTORE_TEST_REDIS_6=
    fi
  fi
  if [[ ! -v RANKSTORE_TEST_ETCD_3_5 ]]; then
    export RANKSTORE_TEST_ETCD_3_5=
    if is_debian; then
      once etcd-3.5 from_debian_suite trixie etcd-server etcd-client
      RANKSTORE_TEST_ETCD_3_5=$cache/etcd-3.5/bin/etcd
    fi
  fi
}

# Leaves empty the variable of each peer that only the full run installs, unless the caller has set it.
do_without_other_versions() {
  local name
  for name in RANKSTORE_TEST_{OLD_PYTHON,OLD_TORCHRUN,OLD_RECORDER,TLS_PYTHON,FRAMEWORKS,REDIS_6,ETCD_3_5,SLURM}; do
    export "$name=${!name:-}"
  done
}

# As from_debian_suite, for a release that may be newer than this machine's: its programs use its own C library.
from_debian_with_libc() {
  local folder=$1 program name libraries loader
  from_debian_suite "$@" libc6
  libraries=$folder/root/usr/lib/$(uname -m)-linux-gnu
  loader=$(echo "$libraries"/ld-linux*)
  for program in "$folder"/root/usr/{bin,sbin}/*; do
    # Slurm's daemons check their own names, to which Debian has added a suffix.
    name=$(basename "$program" -wlm)
    printf '#!/bin/sh\nexec "%s" --argv0 "$0" --library-path "%s" "%s" "$@"\n' \
      "$loader" "$libraries:$libraries/slurm-wlm" "$program" >"$folder/bin/$name"
    chmod +x "$folder/bin/$name"
  done
}

install_slurm() {
  if [[ ! -v RANKSTORE_TEST_SLURM ]]; then
    export RANKSTORE_TEST_SLURM=
    if is_debian; then
      once slurm-24.11 from_debian_with_libc trixie slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge \
        libmunge2 libhwloc15 libnuma1 libgcrypt20 libgpg-error0 libgcc-s1 libudev1 libcap2 libpam0g libaudit1 \
        libcap-ng0 libbz2-1.0 zlib1g liblz4-1 libxxhash0 libreadline8t64 libtinfo6 libdbus-1-3 libsystemd0
      RANKSTORE_TEST_SLURM=$cache/slurm-24.11
    fi
  fi
}

# The tests that have several hosts build their network with `ip`, cut connections with `ss`, and translate addresses
# with `nft`.
install_iproute() {
  PATH=$PATH:/usr/sbin:/sbin
  if ! has ip && is_debian; then
    once iproute2 from_debian_with_libc trixie iproute2 libbpf1 libelf1t64 libmnl0 libcap2 libselinux1 \
      libpcre2-8-0 libzstd1 zlib1g libtirpc3t64 libgssapi-krb5-2 libkrb5-3 libk5crypto3 libcom-err2 libkrb5support0 \
      libkeyutils1
    PATH=$PATH:$cache/iproute2/bin
  fi
  if ! has nft && is_debian; then
    once nftables from_debian_with_libc trixie nftables libnftables1 libnftnl11 libmnl0 libxtables12 libjansson4 \
      libgmp10 libedit2 libtinfo6 libbsd0 libmd0
    PATH=$PATH:$cache/nftables/bin
  fi
}

# Chromium, with those of its libraries that this machine lacks.
chromium_from_debian() {
  local folder=$1 packages
  has apt-get || fail "this needs Chromium on the path, or apt-get"
  private_apt "$folder" update
  mapfile -t packages < <(private_apt "$folder" -o Dir::State::status=/var/lib/dpkg/status \
    install --simulate --no-install-recommends chromium fonts-dejavu-core | awk '$1 == "Inst" { print $2 }')
  from_debian "$folder" "${packages[@]}"
  local libraries=$folder/root/usr/lib/$(uname -m)-linux-gnu
  printf '#!/bin/sh\nXDG_DATA_HOME="%s" LD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$folder/root/usr/share" \
    "$libraries:$libraries/pulseaudio" "$folder/root/usr/lib/chromium/chromium" >"$folder/bin/chromium"
}

# What the dashboard's page and its alert rules are tested with.
install_dashboard_peers() {
  if [[ -z ${RANKSTORE_TEST_CHROMIUM:-} ]]; then
    has chromium || once chromium chromium_from_debian
    RANKSTORE_TEST_CHROMIUM=$(command -v chromium || echo "$cache/chromium/bin/chromium")
  fi
  if [[ -z ${RANKSTORE_TEST_PROMTOOL:-} ]]; then
    once prometheus from_debian prometheus
    RANKSTORE_TEST_PROMTOOL=$cache/prometheus/bin/promtool
  fi
  export RANKSTORE_TEST_CHROMIUM RANKSTORE_TEST_PROMTOOL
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
}

install_old_pytorch() {
  if [[ -z ${RANKSTORE_TEST_OLD_PYTHON:-} ]]; then
    if has micromamba; then
      once pytorch-2.3 from_conda python=3.11 pytorch-cpu=2.3 'numpy<2'
    else
      once pytorch-2.3 from_pypi 'torch==2.3.*' 'numpy<2'
    fi
    export RANKSTORE_TEST_OLD_PYTHON=$cache/pytorch-2.3/bin/python
  fi
}

# The oldest whose torchrun loads plug-ins.
install_oldest_torchrun() {
  if [[ -z ${RANKSTORE_TEST_OLD_TORCHRUN:-} ]]; then
    if has micromamba; then
      once pytorch-2.6 from_conda python=3.11 pytorch-cpu=2.6 numpy
    else
      once pytorch-2.6 from_pypi 'torch==2.6.*' numpy
    fi
    export RANKSTORE_TEST_OLD_TORCHRUN=$cache/pytorch-2.6/bin/python
  fi
}

# The oldest with a flight recorder for gloo.
install_oldest_recorder() {
  if [[ -z ${RANKSTORE_TEST_OLD_RECORDER:-} ]]; then
    if has micromamba; then
      once pytorch-2.8 from_conda python=3.13 pytorch-cpu=2.8 numpy
    else
      once pytorch-2.8 from_pypi 'torch==2.8.*' numpy
    fi
    export RANKSTORE_TEST_OLD_RECORDER=$cache/pytorch-2.8/bin/python
  fi
}

# conda-forge has no build this new.
install_newest_pytorch() {
  if [[ -z ${RANKSTORE_TEST_TLS_PYTHON:-} ]]; then
    once pytorch-2.16 from_pypi 'torch>=2.16' numpy
    export RANKSTORE_TEST_TLS_PYTHON=$cache/pytorch-2.16/bin/python
  fi
}

# NVIDIA builds its launcher only for a later Python and C library, but the part that we run is plain Python.
ft_launcher_from_pypi() {
  local pip=("$RANKSTORE_TEST_TLS_PYTHON" -m pip install --quiet --disable-pip-version-check --target "$1")
  "${pip[@]}" defusedxml grpcio httpx nvidia-ml-py packaging protobuf psutil pyyaml &&
    "${pip[@]}" --no-deps --only-binary :all: --python-version 3.12 --platform "manylinux_2_39_$(uname -m)" "$2"
}

# Where that fails, its variable is left empty, and the benchmark's table says so.
install_ft_launcher() {
  export RANKSTORE_BENCH_FT_LAUNCHER=$cache/ft-launcher
  (once ft-launcher ft_launcher_from_pypi nvidia-resiliency-ext==0.7.1) || true
  if ! PYTHONPATH=$RANKSTORE_BENCH_FT_LAUNCHER "$RANKSTORE_TEST_TLS_PYTHON" -c \
    'import nvidia_resiliency_ext.fault_tolerance.launcher'; then
    rm -rf "$RANKSTORE_BENCH_FT_LAUNCHER"
    RANKSTORE_BENCH_FT_LAUNCHER=
  fi
}

# An environment for building and testing the wheel, which sees PyTorch where that is installed.
beside_pytorch() {
  local folder=$1 python=$2 where='import sysconfig; print(sysconfig.get_path("purelib"))'
  shift 2
  "$python" -m venv "$folder"
  # This comes first, or pip would fetch another PyTorch for a package that needs one.
  "$python" -c "$where" >"$("$folder/bin/python" -c "$where")/pytorch.pth"
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
}

install_python_tools() {
  install_pytorch
  once python-tools beside_pytorch "$RANKSTORE_TEST_PYTHON" maturin mypy prometheus-client pytest pyyaml
  export RANKSTORE_TEST_TOOLS=$cache/python-tools
}

# What the recipes in docs/frameworks.md run on, and the loader's peer in the benchmark.
install_frameworks() {
  if [[ -z ${RANKSTORE_TEST_FRAMEWORKS:-} ]]; then
    install_pytorch
    once frameworks beside_pytorch "$RANKSTORE_TEST_PYTHON" accelerate transformers lightning torchdata
    export RANKSTORE_TEST_FRAMEWORKS=$cache/frameworks/bin/python
  fi
}

# Builds the wheel in a cargo profile, and puts it on the paths until the script ends. It gets a folder
# of its own, so that two checkouts can do so at once.
install_wheel() {
  install_python_tools
  local python=$RANKSTORE_TEST_TOOLS/bin/python
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  "$RANKSTORE_TEST_TOOLS/bin/maturin" build --quiet --locked --profile "$1" \
    --manifest-path python/Cargo.toml --interpreter "$python" --out "$scratch"
  "$python" -m pip install --quiet --disable-pip-version-check --target "$scratch/site" "$scratch"/*.whl
  # Python reads `.pth` files where packages are installed, and not on PYTHONPATH.
  echo 'import os, site; site.addsitedir(os.path.dirname(__file__))' >"$scratch/site/sitecustomize.py"
  export PYTHONPATH=$scratch/site PATH=$scratch/site/bin:$PATH
}

# With Zig as its linker, maturin builds for an older C library than this machine's.
install_release_tools() {
  once release-tools from_pypi 'maturin[zig]>=1.9.4,<2'
  release_tools=$cache/release-tools
}

install_ruff() {
  if has micromamba; then once ruff from_conda ruff; else once ruff from_pypi ruff; fi
  ruff=$cache/ruff/bin/ruff
}
