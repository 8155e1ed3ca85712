# Sourced by demo and test: moves to the checkout, activates .venv (made on first use), and defines install_kirigemm.
# PYTHON names the interpreter that .venv is made from.

cd "$(dirname "${BASH_SOURCE[0]}")/.."

fail() {
    echo "error: $*" >&2
    exit 1
}

step() { printf '\n== %s\n' "$*"; }

make_venv() {
    local python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "kirigemm needs Python 3.11 or newer. Set PYTHON to one."
    "$python" -m venv --clear --without-pip .venv
    # torch's CUDA build takes gigabytes, so an interpreter that has torch lends its packages.
    "$python" -c 'import importlib.util, os
if torch := importlib.util.find_spec("torch"):
    print(os.path.dirname(os.path.dirname(torch.origin)))
' >"$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
    .venv/bin/python -c 'import pip' 2>/dev/null || .venv/bin/python -m ensurepip --default-pip >/dev/null ||
        fail "This Python has no pip. On Debian or Ubuntu, install python3-venv."
}

# Builds the checkout into .venv, with extras such as "[cuda]". It downloads only what .venv lacks.
install_kirigemm() {
    step "Installing kirigemm${1:-} in .venv"
    command -v "${CXX:-c++}" >/dev/null || fail "The build needs a C++ compiler. On Debian or Ubuntu, install g++."
    local pip=(python -m pip install --quiet --disable-pip-version-check) requirements
    # Without build isolation, CMake's paths stay the same and a second build compiles only what changed.
    mapfile -t requirements < <(python -c 'import shutil, tomllib
with open("pyproject.toml", "rb") as file:
    needed = tomllib.load(file)["build-system"]["requires"]
print(*needed, *(tool for tool in ("cmake", "ninja") if not shutil.which(tool)), sep="\n")
')
    "${pip[@]}" "${requirements[@]}"
    "${pip[@]}" --no-build-isolation --editable ".${1:-}"
}

.venv/bin/python -c 'import pip' 2>/dev/null || make_venv
export PATH="$PWD/.venv/bin:$PATH"
