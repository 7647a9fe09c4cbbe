#!/bin/sh
# The wheel in dist/ must answer a question in a new root file system that has only Python. Run it as root, on Debian.
set -eu
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
# shellcheck disable=SC1091
. /etc/os-release
mirror=$(apt-get indextargets --format '$(REPO_URI)' "Codename: $VERSION_CODENAME" | head -n 1)
debootstrap --variant=minbase --include=python3 "$VERSION_CODENAME" "$root" "$mirror" > /dev/null
"$1" -m pip install --quiet --disable-pip-version-check --target "$root/opt/site" dist/*.whl

fact="The port for billing is 48213."
answer=$(echo "$fact" | PYTHONPATH=/opt/site chroot "$root" /usr/bin/python3 -m hysparse run -m needle-4m --device cpu \
  --file - "What is the port for billing?")
[ "$answer" = "$fact" ] || { echo "The wheel answered: $answer" >&2; exit 1; }
echo "The wheel works in a bare root file system"
