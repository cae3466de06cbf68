# shellcheck shell=bash
# Set-up shared by scripts/test, bench/race and .ci/run.

export AWS_EC2_METADATA_DISABLED=true

cache=${XDG_CACHE_HOME:-$HOME/.cache}/headrace-dev
mkdir -p "$cache"

# shellcheck disable=SC2034 # used by the scripts that source this one
lab_packages=(qemu-system-x86 kmod cpio xz-utils zstd iproute2 ibverbs-providers)

die() {
	echo "${0##*/}: $*" >&2
	exit 1
}

step() { printf '\n== %s (at %d s)\n' "$*" "$SECONDS"; }

apt_get() {
	local sudo=()
	((EUID == 0)) || sudo=(sudo)
	"${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@" >&2
}

# Installs those of the named Debian packages that are missing, or says how to.
install_packages() {
	local package missing=()
	for package; do
		[[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
	done
	((${#missing[@]})) || return 0
	echo "Installing ${missing[*]}" >&2
	apt_get update && apt_get install --yes --no-install-recommends "${missing[@]}" && return
	echo "As root, run: apt-get install --no-install-recommends ${missing[*]}" >&2
	return 1
}
