#!/bin/sh
# prune.sh DIR REVISION: if DIR lacks REVISION, deletes its other revisions but the current one.
set -eu
cd "$1"
[ ! -e "$2" ] || exit 0
current=$(readlink current || true)
rm -rf .pruned
for name in * .headrace-partial.*; do
	revision=${name#.headrace-partial.}
	if [ "$revision" != "$2" ] && [ "$name" != "$current" ] &&
		printf '%s' "$revision" | grep -qzxE '[0-9a-f]{40}(-[0-9a-f]{8})?|[0-9a-f]{64}'; then
		echo "Deleting $name"
		# A directory with the name of a revision is always whole.
		mv "$name" .pruned
		rm -rf .pruned
	fi
done
