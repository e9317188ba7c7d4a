"""Each subcommand is a module with `execute(arguments)`. Only the one that runs is imported."""
