"""Model architectures, encoders and losses. They do not depend on the config or on devices."""
