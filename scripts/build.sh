#!/usr/bin/env bash
# Installs the packages that are missing, on Debian or Ubuntu, and builds into build/. Arguments go to cmake --build.
# Inside the conda environment from scripts/environment.yml, or on another system, it only builds.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ! -e ${CONDA_PREFIX:-/nonexistent}/include/dnnl.hpp ]] && command -v apt-get >/dev/null; then
  scripts/apt_install.sh g++ cmake ninja-build ccache dpkg-dev file python3 curl ca-certificates \
    openmpi-bin libopenmpi-dev \
    libdnnl-dev libhwy-dev libyaml-cpp-dev libspdlog-dev libfmt-dev libcli11-dev nlohmann-json3-dev \
    libarchive-dev zlib1g-dev libjpeg-dev libpng-dev libgif-dev libtiff-dev libwebp-dev libleptonica-dev \
    libutf8proc-dev libxxhash-dev rapidjson-dev 'libcatch2-dev|catch2'
fi
cmake --preset release --log-level=WARNING || {
  echo "If a library is missing or too old, use the conda-forge environment in scripts/environment.yml" >&2
  exit 1
}
cmake --build --preset release "$@"
