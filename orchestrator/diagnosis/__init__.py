"""`raysft doctor` and `raysft netbench`: what a cluster has, and how fast its links are."""
