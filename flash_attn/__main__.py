"""`python -m flash_attn` is the `flash-attn` command."""

from flash_attn._cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
