from tuning import cli, folders  # noqa: F401
