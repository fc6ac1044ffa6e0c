"""The `flash-attn` command. Each subcommand has `add_arguments` and `run`. Internal."""
