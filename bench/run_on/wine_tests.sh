#!/usr/bin/env bash
# Run the tests on Python for Windows, under Wine. It needs wine, wine64, micromamba and pip.
#
#     bench/run_on/wine_tests.sh [--sample | PYTEST'S ARGUMENTS...]
#
# ONNX Runtime is left out, since it crashes under Wine.
# The first run installs that Python in $IRCOMP_WINE, by default ~/.cache/ircomp-wine-python.
set -euo pipefail
cd "$(dirname "$0")/../.."
home=${IRCOMP_WINE:-$HOME/.cache/ircomp-wine-python}
packages=$home/winpy/Lib/site-packages

if [ ! -e "$home/installed" ]; then
  micromamba create -q -y -p "$home/winpy" --platform win-64 -c conda-forge python=3.11
  mapfile -t needed < <(python -c '
import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")')
  pip install -q --no-compile --platform win_amd64 --python-version 3.11 --only-binary=:all: \
    --upgrade --target "$packages" "${needed[@]}" 'pytest>=9' colorama hypothesis
  touch "$home/installed"
fi
rm -rf "$packages/ircomp"
cp -rp ircomp "$packages"
cp -rp grammar "$packages/ircomp"

if [ "${1:-}" = --sample ]; then
  set -- tests/test_hosts.py tests/runtime tests/test_cached_libraries.py tests/adapter/test_session.py
fi
unset PYTHONPATH
export WINEPREFIX=${WINEPREFIX:-$home/prefix} WINEDEBUG=-all LC_ALL=C.UTF-8 PYTHONSAFEPATH=1
# The tests read their own files without naming an encoding.
export PYTHONUTF8=1
# NumPy crashes with Wine's own C library, and Python if a standard stream is a file.
export WINEDLLOVERRIDES='ucrtbase=n,b;winedbg.exe=d'
true | wine "$home/winpy/python.exe" -m pytest -q -m "slow or not slow" -p no:cacheprovider \
  -o faulthandler_timeout=300 -o faulthandler_exit_on_timeout=true "$@" 2>&1 | cat
