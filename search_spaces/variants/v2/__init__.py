"""The rewrites that came after the first release. Once released, they are frozen like `v1`."""
