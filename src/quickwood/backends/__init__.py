"""Where boosters run, other than on this machine's threads."""
