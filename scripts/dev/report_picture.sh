#!/usr/bin/env bash
# Makes docs/images/report.png, the top of the report on some runs. It needs Chromium.
#   scripts/dev/report_picture.sh RUN_DIR...     HEIGHT is in pixels
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$root/build/vit_train" report "$@" --output "$work/report.html"
flags=(--headless --hide-scrollbars --disable-gpu --disable-background-networking --user-data-dir="$work/profile")
((EUID != 0)) || flags+=(--no-sandbox) # Chromium refuses root otherwise
chromium "${flags[@]}" --window-size="1328,${HEIGHT:-780}" --screenshot="$root/docs/images/report.png" \
  "file://$work/report.html" 2>&1 | tail -1
