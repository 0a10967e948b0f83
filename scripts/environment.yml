# Everything that the build and the tests need, for machines where you are not root:
#   conda env create -f scripts/environment.yml && conda activate vit_train && scripts/quickstart.sh
# On a cluster that has its own Open MPI, leave out `openmpi` and load that.
name: vit_train
channels:
  - conda-forge
  - nodefaults
dependencies:
  - c-compiler
  - cxx-compiler
  - cmake>=3.22
  - ninja
  - openmpi
  - onednn=*=omp*
  - libhwy
  - yaml-cpp
  - spdlog
  - fmt
  - cli11
  - nlohmann_json
  - rapidjson
  - libarchive
  - zlib
  - libjpeg-turbo
  - libpng
  - giflib
  - libtiff
  - libwebp-base
  - leptonica
  - libutf8proc
  - xxhash
  - catch2
  - python>=3.10
  - curl
