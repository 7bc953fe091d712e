"""The entry point in a checkout. The installed package provides the same command as `mcan`."""

from mcan_jax.cli import main

if __name__ == "__main__":
    main()
