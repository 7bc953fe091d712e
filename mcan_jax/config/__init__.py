"""The config schema, and loading, overriding and validating configs."""
