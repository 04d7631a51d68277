# Sourced by the other scripts: makes .venv, pinned by constraints.txt, and puts it on PATH.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
wanted=$(cat pyproject.toml ci/constraints.txt <(pwd) | cksum)
if [ "$(cat .venv/installed 2>/dev/null)" != "$wanted" ]; then
  echo "Installing qmigrate and its tools into .venv" >&2
  "${PYTHON:-python3}" -m venv .venv
  .venv/bin/python -m pip install --quiet --constraint ci/constraints.txt --editable '.[dev]' >&2
  echo "$wanted" > .venv/installed
fi
export PATH="$PWD/.venv/bin:$PATH"
