"""One module for each subcommand, with `execute(arguments)`. Only the one that runs is imported."""
